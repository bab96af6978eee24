"""A sealed segment's sidecar: a short outline that is read at start, and a sparse index that is read when needed.

A sidecar only saves a scan. So it is never synced, and one that is missing or bad is made again from its segment.
"""

from contextlib import closing, suppress
from functools import lru_cache
from pathlib import PurePath
from typing import TypeVar

import msgspec
from msgspec import Struct

from quorumlog.partitions.raft.entries import TermStart

from .disk import Disk
from .errors import Damaged
from .formats import FILE_HEADER_BYTES, SIDECAR
from .frames import Corruption, FileFrameReader, FileFrameWriter, check_header
from .segment import Point, Segment

SUFFIX = ".index"
_CACHED_INDEXES = 64
_CHUNK_BYTES = 1024

T = TypeVar("T")


class _Outline(Struct, frozen=True, array_like=True):
    """All that recovery needs of a segment that it does not replay."""

    end: Point
    terms: list[TermStart]


_OUTLINE = msgspec.msgpack.Decoder(_Outline)
_POINTS = msgspec.msgpack.Decoder(list[Point])


class Sidecars:
    """Shared by all of a broker's journals, and thread-safe."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._cached_points = lru_cache(_CACHED_INDEXES)(self._read_points)

    def save(self, segment: Segment) -> None:
        """Move the sparse index out of memory. If the disk is full it stays there, and the log works on."""
        if not segment.size_is_known:
            return
        frames = FileFrameWriter(SIDECAR.header)
        frames.add(segment.first_index, _Outline(segment.end, segment.terms))
        frames.add(segment.first_index, segment.points)
        with suppress(OSError):
            with closing(self._disk.open(_path(segment), create=True)) as file:
                frames.write(file, 0)
            segment.points = []

    def load_outline(self, segment: Segment) -> bool:
        """False if the segment has to be scanned."""
        try:
            outline = self._read(segment, _OUTLINE, skip=0)
        except (FileNotFoundError, Damaged):
            return False
        segment.end, segment.terms, segment.points = outline.end, outline.terms, []
        return True

    def points(self, segment: Segment) -> list[Point]:
        """An index that had to be rebuilt is left in the segment, for its journal to save."""
        if points := segment.points:
            return points
        try:
            return self._cached_points(segment)
        except (FileNotFoundError, Damaged):
            return _rebuild(segment)

    def is_intact(self, segment: Segment) -> bool:
        """A sidecar that has yet to be saved counts as intact."""
        try:
            return bool(segment.points or (self._read(segment, _OUTLINE, skip=0) and self._read_points(segment)))
        except (FileNotFoundError, Damaged):
            return False

    def rebuild(self, segment: Segment) -> None:
        _rebuild(segment)
        if segment.points:
            self.save(segment)

    def _read_points(self, segment: Segment) -> list[Point]:
        return self._read(segment, _POINTS, skip=1)

    def _read(self, segment: Segment, decoder: msgspec.msgpack.Decoder[T], skip: int) -> T:
        path = _path(segment)
        with closing(self._disk.open(path)) as file:
            check_header(SIDECAR, file, path)
            frames = FileFrameReader(file, path, FILE_HEADER_BYTES, file.size(), _CHUNK_BYTES)
            for _ in range(skip):
                frames.skip(segment.first_index)
            return frames.take(segment.first_index, decoder)


def _rebuild(segment: Segment) -> list[Point]:
    """Scan the segment for its sparse index. A partial index serves only this read, which reports the damage."""
    rebuilt = Segment(segment.file, segment.first_index, segment.first_position)
    with suppress(Corruption, FileNotFoundError):
        rebuilt.scan_all(segment.end.index)
    if rebuilt.end.index == segment.end.index:
        segment.points = rebuilt.points
    return rebuilt.points


def _path(segment: Segment) -> PurePath:
    return segment.file.path.with_suffix(SUFFIX)
