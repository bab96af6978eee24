"""One round of asking the other brokers for a good copy."""

import math
from collections.abc import Awaitable, Callable
from enum import Enum

import trio

from quorumlog.partitions.storage.repair_io import RepairCopy, RepairRequest
from quorumlog.protocol.ids import PartitionId

from .maintenance import CopySources


class RepairFailure(Enum):
    """Why damage is still there, and what to do about it."""

    UNANSWERED = "no broker in touch has a good copy", "bring back the brokers that hold the other replicas"
    NO_COPY = "no replica has a good copy", "put the file back from a copy of the disk, or restore a backup"
    UNWRITABLE = "the good copy cannot be written", "check the disk and its free space"

    def __init__(self, reason: str, cure: str) -> None:
        self.reason = reason
        self.cure = cure


async def refetch(
    copy_sources: CopySources,
    partition: PartitionId,
    wanted: RepairRequest,
    use: Callable[[RepairCopy], Awaitable[object]],
) -> RepairFailure | None:
    """Each copy goes to `use` as it arrives, until that returns something true. None means that one was used."""
    send, answers = trio.open_memory_channel[RepairCopy | None](math.inf)
    failure = RepairFailure.NO_COPY
    for _ in range(copy_sources.ask(partition, wanted, send.send_nowait)):
        if (copy := await answers.receive()) is None:
            failure = RepairFailure.UNANSWERED
        elif await use(copy):
            return None
        elif copy.snapshot or copy.frames:  # it has compacted that, or has yet to learn what has committed
            failure = RepairFailure.UNANSWERED
    return failure
