"""What a pipeline carries: callers' submissions, and the numbered batches that it makes of them."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import TypeVar

from msgspec import Struct

from quorumlog.protocol.batch import MERGED_FLAG, Envelope, Sifted, pack_batch
from quorumlog.protocol.columns import Columns
from quorumlog.protocol.errors import QuorumlogError, Rejected
from quorumlog.protocol.records import Ack

T = TypeVar("T")


class PartlyRejected(Rejected):
    """The outcome of a producer's submission that was taken only up to one of its records."""

    def __init__(self, sifted: Sifted) -> None:
        super().__init__(sifted.reason)
        self.sifted = sifted


class Submission(Struct, eq=False):
    """One call's records, or one batch of a producer's. One that is already packed is never merged with others."""

    content: Columns | tuple[Envelope, bytes]
    count: int
    size_bytes: int
    done: Callable[[Ack | QuorumlogError], None] | None = None  # set while somebody waits
    batch: "InFlightBatch | None" = None
    last_try: bool = False

    def finish(self, outcome: Ack | QuorumlogError) -> None:
        done, self.done, self.batch = self.done, None, None
        if done:
            done(outcome)


class InFlightBatch:
    """A batch with its producer id, epoch and sequence. Every attempt sends the same bytes.

    It is `settled` once it has a final outcome, and `interrupted` if some attempt ended without one.
    """

    __slots__ = ("call_id", "count", "data", "first_sent_at", "interrupted", "settled", "submissions")

    def __init__(self, submissions: list[Submission], producer_id: int, epoch: int, sequence: int, now: float) -> None:
        envelope, body = _pack(submissions)
        envelope.producer_id, envelope.epoch, envelope.sequence = producer_id, epoch, sequence
        self.data = envelope.wrap(body)
        self.count = envelope.count
        self.submissions = submissions
        self.first_sent_at = now
        self.call_id = 0  # of the attempt that is under way
        self.interrupted = False
        self.settled = False
        for submission in submissions:
            submission.batch = self

    @property
    def known_unwritten(self) -> bool:
        """Every attempt was refused, so the batch is not written and never will be unless it is sent again."""
        return not (self.interrupted or self.call_id or self.settled)

    @property
    def wanted(self) -> bool:
        """Whether any caller still waits for its outcome."""
        return not self.settled and any(submission.done for submission in self.submissions)


def _pack(submissions: list[Submission]) -> tuple[Envelope, bytes]:
    if len(submissions) == 1:
        content = submissions[0].content
        return pack_batch(content) if isinstance(content, Columns) else content
    parts = [submission.content for submission in submissions if isinstance(submission.content, Columns)]
    assert len(parts) == len(submissions)
    counts = [submission.count for submission in submissions]
    timestamps = [part.timestamps for part in parts]
    envelope, body = pack_batch(
        Columns(
            _join([part.keys for part in parts], counts, None),
            list(chain.from_iterable(part.values for part in parts)),
            _join(timestamps, counts, 0),
            _join([part.headers for part in parts], counts, ()),
        )
    )
    envelope.flags = MERGED_FLAG
    return envelope, body


def _join(columns: list[Sequence[T]], counts: list[int], absent: T) -> list[T]:
    """One column from several, each of which may be cut short to one item for all, or to none."""
    joined = list(chain.from_iterable(columns))
    if 0 < len(joined) < sum(counts):
        joined = []
        for column, count in zip(columns, counts, strict=True):
            joined += column if len(column) == count else [column[0] if column else absent] * count
    return joined
