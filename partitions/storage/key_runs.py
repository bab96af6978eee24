"""The pieces of an index of keys. A run is the sorted rows of a stretch of the log, and never changes.

A row is a key's digest and then a position, big-endian. So rows sort as bytes, each key's are together and in order,
and sorting, merging and searching all run in C.
"""

import struct
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from hashlib import blake2s
from itertools import chain
from typing import Protocol

from msgspec import Struct

ROW = struct.Struct(">16sQ")  # it keeps 128 bits of a digest, which is too many for two keys to share
_AFTER_ALL_ROWS = b"\xff" * (ROW.size + 1)
_TIER_RUNS = 4


def rows_of(keys: Sequence[bytes | None], first_position: int) -> list[bytes]:
    """A row for each of these consecutive records that has a key."""
    numbered = enumerate(keys, first_position)
    return [ROW.pack(blake2s(key).digest(), position) for position, key in numbered if key is not None]


class KeyRun(Protocol):
    """The rows of the records from `start_position` up to `end_position`."""

    start_position: int
    end_position: int
    count: int

    def rank(self, row: bytes) -> int:
        """How many of its rows sort before this one."""

    def rows(self, start_rank: int, end_rank: int) -> list[bytes]: ...


class MemoryRun:
    """A run that is not yet in a file."""

    def __init__(self, rows: list[bytes], start_position: int, end_position: int) -> None:
        self.start_position = start_position
        self.end_position = end_position
        self.count = len(rows)
        self._rows = sorted(rows)

    def rank(self, row: bytes) -> int:
        return bisect_left(self._rows, row)

    def rows(self, start_rank: int, end_rank: int) -> list[bytes]:
        return self._rows[start_rank:end_rank]


def merged(runs: Sequence[KeyRun]) -> MemoryRun:
    rows = list(chain.from_iterable(run.rows(0, run.count) for run in runs))
    return MemoryRun(rows, runs[0].start_position, runs[-1].end_position)


def due_for_merge(runs: Sequence[KeyRun]) -> int:
    """How many of the newest runs to merge: all from the oldest that is at most a quarter of what they would make.

    So a row is written again only when its run grows about fourfold, and there are some three runs of each size.
    """
    due = total = 0
    for taken, run in enumerate(reversed(runs), 1):
        total += run.count
        if taken > 1 and _TIER_RUNS * run.count <= total:
            due = taken
    return due


def next_rows(runs: Sequence[KeyRun], start_row: bytes, rows_per_run: int) -> tuple[list[bytes], bytes | None]:
    """The first rows of these runs from `start_row` on, unsorted, and the row to go on from. None at the end."""
    starts = [(run, run.rank(start_row)) for run in runs]
    limits = chain.from_iterable(run.rows(rank + rows_per_run, rank + rows_per_run + 1) for run, rank in starts)
    end_row = min(limits, default=_AFTER_ALL_ROWS)
    rows = list(chain.from_iterable(run.rows(rank, run.rank(end_row)) for run, rank in starts))
    return rows, None if end_row == _AFTER_ALL_ROWS else end_row


class IndexView(Struct, frozen=True):
    """An index as of one moment: runs that follow each other, oldest first. Any thread may search it."""

    runs: tuple[KeyRun, ...] = ()

    @property
    def end_position(self) -> int:
        return self.runs[-1].end_position if self.runs else 0

    def version(self, key: bytes) -> int:
        """How many records the key has. It costs the same however many that is."""
        return sum(end - start for _, start, end in self._ranks(self.runs, key, 0, self.end_position))

    def positions(self, key: bytes, start_position: int, end_position: int, limit: int) -> list[int]:
        rows: list[bytes] = []
        for run, start, end in self._ranks(self.runs, key, start_position, end_position):
            rows += run.rows(start, min(end, start + limit - len(rows)))
            if len(rows) == limit:
                break
        return [position for _, position in ROW.iter_unpack(b"".join(rows))]

    def first_of_last(self, key: bytes, end_position: int, last: int) -> int:
        """The position of the first of the key's `last` records before `end_position`, or that if there are none."""
        first = end_position
        for run, start, end in self._ranks(self.runs[::-1], key, 0, end_position):
            if not last:
                break
            start = max(start, end - last)
            _, first = ROW.unpack(run.rows(start, start + 1)[0])
            last -= end - start
        return first

    @staticmethod
    def _ranks(runs: Sequence[KeyRun], key: bytes, start: int, end: int) -> Iterator[tuple[KeyRun, int, int]]:
        """Each run that has records of the key between these positions, and the ranks at which they start and end."""
        digest = blake2s(key).digest()
        start_row, end_row = ROW.pack(digest, start), ROW.pack(digest, end)
        for run in runs:
            if start < run.end_position and run.start_position < end:
                start_rank, end_rank = run.rank(start_row), run.rank(end_row)
                if start_rank < end_rank:
                    yield run, start_rank, end_rank
