"""What a lane carries: parcels, which callers hand over, and flights, which are parcels numbered as one batch."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import TypeVar

from ...protocol.batch import MERGED_FLAG, Envelope, Sifted, pack_batch
from ...protocol.columns import Columns
from ...protocol.errors import QuorumlogError, Rejected
from ...protocol.records import Ack

T = TypeVar("T")


class PartlyRejected(Rejected):
    """The outcome of a producer's parcel that was taken only up to one of its records."""

    def __init__(self, sifted: Sifted) -> None:
        super().__init__(sifted.reason)
        self.sifted = sifted


class Parcel:
    """One call's records, or one batch of a producer's. One that is packed already travels alone."""

    __slots__ = ("content", "count", "done", "flight", "last_try", "size_bytes")

    def __init__(self, content: Columns | tuple[Envelope, bytes], size_bytes: int) -> None:
        self.content = content
        self.count = len(content.values) if isinstance(content, Columns) else content[0].count
        self.size_bytes = size_bytes
        self.done: Callable[[Ack | QuorumlogError], None] | None = None  # set while somebody waits
        self.flight: Flight | None = None
        self.last_try = False

    def finish(self, outcome: Ack | QuorumlogError) -> None:
        done, self.done, self.flight = self.done, None, None
        if done:
            done(outcome)


class Flight:
    """A batch under its producer id, epoch and sequence. Every attempt sends the same bytes."""

    __slots__ = ("batch", "call_id", "count", "first_sent_at", "interrupted", "parcels", "settled")

    def __init__(self, parcels: list[Parcel], producer_id: int, epoch: int, sequence: int, now: float) -> None:
        envelope, body = _pack(parcels)
        envelope.producer_id, envelope.epoch, envelope.sequence = producer_id, epoch, sequence
        self.batch = envelope.wrap(body)
        self.count = envelope.count
        self.parcels = parcels
        self.first_sent_at = now
        self.call_id = 0  # of the attempt that is under way
        self.interrupted = False
        self.settled = False
        for parcel in parcels:
            parcel.flight = self

    @property
    def clean(self) -> bool:
        """Every attempt was refused, so the batch is not written and never will be unless it is sent again."""
        return not (self.interrupted or self.call_id or self.settled)

    @property
    def wanted(self) -> bool:
        return not self.settled and any(parcel.done for parcel in self.parcels)


def _pack(parcels: list[Parcel]) -> tuple[Envelope, bytes]:
    if len(parcels) == 1:
        content = parcels[0].content
        return pack_batch(content) if isinstance(content, Columns) else content
    parts = [parcel.content for parcel in parcels if isinstance(parcel.content, Columns)]
    assert len(parts) == len(parcels)
    counts = [parcel.count for parcel in parcels]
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
