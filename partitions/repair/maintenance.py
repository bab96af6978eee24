"""What a broker's replicas share to look after their disk: other brokers' copies, free space, and counts."""

from collections.abc import Callable
from typing import Protocol

import trio
from msgspec import Struct

from quorumlog.partitions.storage.repair_io import RepairCopy, RepairRequest
from quorumlog.partitions.storage.space import Space
from quorumlog.protocol.ids import PartitionId


class CopySources(Protocol):
    def ask(self, partition: PartitionId, wanted: RepairRequest, answered: Callable[[RepairCopy | None], None]) -> int:
        """Asks every other broker, and returns how many that is. One that cannot be reached answers None."""


class DiskCounters(Struct):
    """Since the broker started."""

    damage_found: int = 0  # places
    damage_repaired: int = 0
    scrubbed_bytes: int = 0
    scrub_passes: int = 0
    replica_failures: int = 0  # times that a replica stopped over an error
    appends_refused_for_space: int = 0


class Maintenance(Struct, frozen=True):
    copy_sources: CopySources
    space: Space
    counters: DiskCounters
    tasks: trio.Nursery
