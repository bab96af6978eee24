"""The errors that users see."""

from .records import Event

WITHHELD_VERSION = -1  # not None, which as the next append's `expected_version` would drop the condition


class QuorumlogError(Exception):
    """The base of every error that Quorumlog raises."""


class TopicNotFound(QuorumlogError):
    """There is no such topic. Nothing was written."""


class GroupNotFound(QuorumlogError):
    """There is no such group."""


class PartitionLost(QuorumlogError):
    """A consumer cannot commit for a partition that is no longer its own. It may go on consuming."""


class Rejected(QuorumlogError):
    """The request is wrong and would be refused again. Nothing was written."""


class RecordRejected(Rejected):
    """One of a producer's records was refused. Its partition has all that was sent to it before, and nothing after.

    `index` counts the producer's sends from 0. `others` are the later records at which other partitions stopped.
    """

    def __init__(self, index: int, partition: int, record: Event, reason: str) -> None:
        super().__init__(index, partition, record, reason)
        self.index = index
        self.partition = partition
        self.record = record
        self.reason = reason
        self.others: list[RecordRejected] = []

    def __str__(self) -> str:
        key = "" if self.record.key is None else f"key {self.record.key!r:.60}, "
        others = "".join(f"; partition {it.partition} stopped at record {it.index}" for it in self.others[:10])
        return (
            f"the producer's record {self.index} (counting from 0; {key}value {self.record.value!r:.60}) was rejected,"
            f" and partition {self.partition} has only those before it: {self.reason}{others}"
        )


class TopicExists(Rejected):
    """A topic of that name is already there."""


class Unauthenticated(Rejected):
    """The cluster wants a token, and there is none or it does not know this one."""


class Forbidden(Rejected):
    """The token lacks the right that the request needs."""


class StaleCheckpoint(Rejected):
    """The checkpoint is of another topic than the one that has the name now, so its positions mean nothing there."""


class PositionConflict(QuorumlogError):
    """The append's condition failed: `actual` is the partition's end, or the key's version. Nothing was written.

    A token that may not read the topic is not told the version, and gets -1.
    """

    def __init__(self, message: str, actual: int) -> None:
        super().__init__(message, actual)
        self.actual = actual

    def __str__(self) -> str:
        return str(self.args[0])


class Unavailable(QuorumlogError):
    """The cluster could not take the request by its deadline. Nothing was written."""


class OutcomeUnknown(QuorumlogError):
    """The request was sent and no answer came by its deadline. It may have been written."""


class PositionOutOfRange(QuorumlogError):
    """The position is outside the partition, which holds `start` up to but not including `end`."""

    def __init__(self, message: str, start: int, end: int) -> None:
        super().__init__(message, start, end)
        self.start = start
        self.end = end

    def __str__(self) -> str:
        return str(self.args[0])


class ProtocolError(QuorumlogError):
    """The other end of a connection sent something that this version cannot accept."""
