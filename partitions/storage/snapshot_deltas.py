"""An old snapshot, stored as its difference from the next. So a partition keeps its sources twice, not once a segment.

A state is a version byte and a MessagePack array. Its largest map is its *table*: from names to numbers, with new names
added at the end. A delta holds the numbers that differ in the table, and all other fields whole.
Deltas lean on newer snapshots, never on older ones, so dropping the front of the log rewrites nothing.
"""

from collections.abc import Sequence
from itertools import compress, count
from operator import ne

import msgspec
from fastcrc import crc32
from msgspec import Raw, Struct
from msgspec.structs import replace

from quorumlog.partitions.raft.entries import Snapshot

_FIELDS = msgspec.msgpack.Decoder(list[Raw])
_TABLE = msgspec.msgpack.Decoder(dict[str, int])
_MAP_TAGS = {*range(0x80, 0x90), 0xDE, 0xDF}  # with which a map begins in MessagePack
_MAX_SHARE = 0.5  # of the snapshot's size, for a delta to be worth having


class SnapshotDelta(Struct, frozen=True, array_like=True):
    """How to make a snapshot from the one at `base_index`."""

    head: Snapshot  # with the state up to its table
    tail: bytes  # the state after its table
    checksum: int  # of the whole state
    base_index: int
    length: int | None = None  # how many of the base's names the table has; None if the two tables are the same
    places: list[int] = []  # in the table, of the numbers that differ
    numbers: list[int] = []

    @property
    def index(self) -> int:
        return self.head.index


def delta_of(snapshot: Snapshot, base: Snapshot) -> SnapshotDelta | None:
    """None unless a delta gives back exactly this snapshot, and is much smaller."""
    try:
        (head, table, tail), (_, base_table, _) = _split(snapshot.state), _split(base.state)
        delta = SnapshotDelta(replace(snapshot, state=head), tail, crc32.iscsi(snapshot.state), base.index)
        if table != base_table:
            numbers = list(_TABLE.decode(table).values())
            places = list(compress(count(), map(ne, numbers, _TABLE.decode(base_table).values())))
            delta = replace(delta, length=len(numbers), places=places, numbers=[numbers[place] for place in places])
    except ValueError:  # there is no table
        return None
    small = len(msgspec.msgpack.encode(delta)) <= _MAX_SHARE * len(snapshot.state)
    return delta if small and apply_deltas(base, [delta]) == snapshot else None


def apply_deltas(base: Snapshot, deltas: Sequence[SnapshotDelta]) -> Snapshot | None:
    """The first delta's snapshot. Each leans on the next, and the last on `base`. None if that is not their base."""
    try:
        _, table, _ = _split(base.state)
        if changes := [delta for delta in deltas if delta.length is not None]:
            decoded = _TABLE.decode(table)
            numbers = list(decoded.values())
            for delta in reversed(changes):
                del numbers[delta.length :]
                for place, number in zip(delta.places, delta.numbers, strict=True):
                    numbers[place] = number
            table = msgspec.msgpack.encode(dict(zip(decoded, numbers, strict=False)))
    except (ValueError, IndexError):
        return None
    wanted = deltas[0]
    state = wanted.head.state + table + wanted.tail
    return replace(wanted.head, state=state) if crc32.iscsi(state) == wanted.checksum else None


def _split(state: bytes) -> tuple[bytes, bytes, bytes]:
    """What comes before its table, the table, and what comes after."""
    fields = map(bytes, _FIELDS.decode(memoryview(state)[1:]))
    return state.partition(max((field for field in fields if field[0] in _MAP_TAGS), key=len))
