"""What a broker's replicas share to look after their disk: other brokers' copies, free space, and counts."""

from collections.abc import Callable
from typing import Protocol

import trio
from msgspec import Struct

from ..protocol.ids import PartitionId
from .journal.patches import Offer, Wanted
from .space import Space


class Donors(Protocol):
    def ask(self, partition: PartitionId, wanted: Wanted, answered: Callable[[Offer | None], None]) -> int:
        """Asks every other broker, and returns how many that is. None is the answer of one that could not say."""


class DiskCounters(Struct):
    """Since the broker started."""

    damage_found: int = 0  # places
    damage_repaired: int = 0
    scrubbed_bytes: int = 0
    scrub_passes: int = 0
    replica_failures: int = 0  # times that a replica stopped over an error
    appends_refused_for_space: int = 0


class Upkeep(Struct, frozen=True):
    donors: Donors
    space: Space
    counters: DiskCounters
    tasks: trio.Nursery
