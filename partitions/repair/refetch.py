"""One round of asking the other brokers for a good copy."""

import math
from collections.abc import Awaitable, Callable
from enum import Enum

import trio

from quorumlog.partitions.replica.maintenance import Donors
from quorumlog.partitions.storage.repair_io import RepairCopy, RepairRequest
from quorumlog.protocol.ids import PartitionId


class Lack(Enum):
    """Why damage is still there, and what to do about it."""

    UNANSWERED = "no broker in touch has a good copy", "bring back the brokers that hold the other replicas"
    NO_COPY = "no replica has a good copy", "put the file back from a copy of the disk, or restore a backup"
    UNWRITABLE = "the good copy cannot be written", "check the disk and its free space"

    def __init__(self, reason: str, cure: str) -> None:
        self.reason = reason
        self.cure = cure


async def refetch(
    donors: Donors, partition: PartitionId, wanted: RepairRequest, use: Callable[[RepairCopy], Awaitable[object]]
) -> Lack | None:
    """Each offer goes to `use` as it arrives, until that returns something true."""
    send, answers = trio.open_memory_channel[RepairCopy | None](math.inf)
    lack = Lack.NO_COPY
    for _ in range(donors.ask(partition, wanted, send.send_nowait)):
        if (offer := await answers.receive()) is None:
            lack = Lack.UNANSWERED
        elif await use(offer):
            return None
        elif offer.snapshot or offer.frames:  # it has compacted that, or has yet to learn what has committed
            lack = Lack.UNANSWERED
    return lack
