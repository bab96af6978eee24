"""Checks a replica's files, copies from them, and writes copies into them. All of it blocks, and needs no open journal.

A committed entry has the same bytes at the same offset of the same file on every replica. So a replica asks for a
place, another reads just there whatever else is damaged, and the frames go back where they were. A crash in the middle
can only have changed bytes that were already bad.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from quorumlog.partitions.raft.entries import ApplicationEntry, Entry, Snapshot
from quorumlog.protocol.limits import KIB, MIB

from .directory import SEGMENT_SUFFIX, SNAPSHOT_SUFFIX, ReplicaDirectory, StoredSnapshot
from .disk import File
from .errors import LostState
from .formats import FILE_HEADER_BYTES, SEGMENT
from .frames import BadSector, Corruption, FileFrameReader, check_header, decode_frame, is_remnant
from .segment import ENTRY
from .watermarks import Watermark, WatermarkSlot

CHECK_BYTES = 256 * KIB  # in one job
COPY_BYTES = 1 * MIB  # in one message, which may pass it by one entry


class FrameLocation(Struct, frozen=True, array_like=True):
    """Where an entry's frame begins. At offset 0, it is the segment's header."""

    segment: int
    index: int
    offset: int

    @classmethod
    def of(cls, rot: Corruption) -> "FrameLocation":
        return cls(int(rot.path.stem), rot.index, rot.offset)


class RepairRequest(Struct, frozen=True, array_like=True):
    """The frames from a place up to `last_index`, or without a place the snapshot at `last_index`."""

    place: FrameLocation | None
    last_index: int


class RepairCopy(Struct, frozen=True, array_like=True):
    """What a replica has of it. One whose log starts later gives the snapshot at its start."""

    frames: list[bytes] = []
    commit_index: int = 0
    snapshot: Snapshot | None = None


def check(directory: ReplicaDirectory, place: FrameLocation, last_index: int) -> FrameLocation | Corruption:
    """Checks some frames from `place`, and returns where to go on or what is wrong."""
    index, offset = place.index, place.offset or FILE_HEADER_BYTES
    try:
        for frame in _frames(directory, place, last_index, CHECK_BYTES):
            index, offset = index + 1, offset + len(frame)
    except Corruption as rot:
        return rot
    return FrameLocation(place.segment, index, offset)


def check_snapshot(directory: ReplicaDirectory, index: int) -> Corruption | None:
    try:
        directory.read_snapshot(index)
    except Corruption as rot:
        return rot
    return None


def read_copy(directory: ReplicaDirectory, mark: Watermark, wanted: RepairRequest) -> RepairCopy:
    """Only what passes its checksums is offered."""
    place, frames = wanted.place, []
    try:
        if place is None or place.index <= mark.start_index:
            index = mark.start_index if place else max(wanted.last_index, mark.start_index)
            return RepairCopy(snapshot=directory.read_snapshot(index).snapshot)
        place = _own_place(directory, mark, place)
        for frame in _frames(directory, place, min(wanted.last_index, mark.last_index), COPY_BYTES):
            frames.append(bytes(frame))
    except Corruption as rot:
        if isinstance(rot, BadSector) and not frames:
            raise  # it cannot say that it has no copy
    return RepairCopy(frames, mark.commit_index)


def repair_header(directory: ReplicaDirectory, first_index: int) -> bool:
    """Every segment has the same, so it needs no copy. A missing file is made. False if nothing was wrong."""
    path = directory.path_of(first_index, SEGMENT_SUFFIX)
    with directory.open(path, create=first_index not in directory.indexes(SEGMENT_SUFFIX)) as file:
        with suppress(Corruption):
            check_header(SEGMENT, file, path)
            return False
        with _still_bad_after_failure(file, 0, bytes(FILE_HEADER_BYTES)):
            file.write(0, SEGMENT.header)
            file.sync()
            directory.sync()
    return True


def write_copy(
    directory: ReplicaDirectory, place: FrameLocation, copy: RepairCopy, is_ours: Callable[[Entry], bool]
) -> FrameLocation | None:
    """Write the frames for as long as each is the entry that was there. Returns the place after them, if any was."""
    path = directory.path_of(place.segment, SEGMENT_SUFFIX)
    entries = [decode_frame(frame, path, index, ENTRY) for index, frame in enumerate(copy.frames, place.index)]
    if not entries:
        return None
    first = entries[0]
    if isinstance(first, ApplicationEntry) and first.opens_segment and first.index != place.segment:
        if not is_ours(first):
            return None
        repair_header(directory, first.index)
        place, path = (
            FrameLocation(first.index, first.index, FILE_HEADER_BYTES),
            directory.path_of(first.index, SEGMENT_SUFFIX),
        )
    with directory.open(path) as file:
        old, size, count = b"", 0, 0
        with suppress(OSError):
            old = file.read(place.offset, sum(map(len, copy.frames)))
        for entry, frame in zip(entries, copy.frames, strict=True):
            if not is_ours(entry) and not is_remnant(old[size : size + len(frame)], frame):
                break
            size, count = size + len(frame), count + 1
        if count:
            bad_bytes = len(copy.frames[0])
            with _still_bad_after_failure(file, place.offset, old[:bad_bytes].ljust(bad_bytes, b"\0")):
                file.write(place.offset, b"".join(copy.frames[:count]))
                file.sync()
    return FrameLocation(place.segment, place.index + count, place.offset + size) if count else None


def reset_to_snapshot(directory: ReplicaDirectory, slot: WatermarkSlot, snapshot: Snapshot) -> None:
    """Begin the log of a closed replica at a snapshot where another's begins, and keep every entry after it."""
    mark, index = slot.watermark, snapshot.index
    has_later = mark.last_index > index or any(first > index for first in directory.indexes(SEGMENT_SUFFIX))
    if has_later and mark.start_index < index >= mark.commit_index and not _follows(directory, snapshot):
        raise LostState(
            f"the log in {directory.path} is damaged before index {index}, and differs from others after it"
        )
    directory.save_snapshot(StoredSnapshot(snapshot, replaces_log=True))
    slot.write_durably(Watermark(index, max(mark.last_index, index), max(mark.commit_index, index)))


def is_snapshot(rot: Corruption) -> bool:
    return rot.path.suffix == SNAPSHOT_SUFFIX


@contextmanager
def _still_bad_after_failure(file: File, offset: int, bad: bytes) -> Iterator[None]:
    """A failed sync leaves pages that read well and are not on the disk, so the next look would find them sound."""
    try:
        yield
    except OSError:
        with suppress(OSError):
            file.write(offset, bad)
        raise


def _own_place(directory: ReplicaDirectory, mark: Watermark, place: FrameLocation) -> FrameLocation:
    """It differs from the asker's if only one of the two has cut that segment, or the asker has lost whole segments."""
    firsts = (first for first in directory.indexes(SEGMENT_SUFFIX) if mark.start_index < first <= place.index)
    if (first_index := max(firsts, default=place.segment)) == place.segment:
        return place
    path = directory.path_of(first_index, SEGMENT_SUFFIX)
    with directory.open(path) as file:
        frames = FileFrameReader(file, path, FILE_HEADER_BYTES, file.size(), CHECK_BYTES)
        for index in range(first_index, place.index):
            frames.skip(index)
    return FrameLocation(first_index, place.index, frames.offset)


def _follows(directory: ReplicaDirectory, snapshot: Snapshot) -> bool:
    """The committed entry after a snapshot opens a segment, in the snapshot's term."""
    index = snapshot.index + 1
    with suppress(Corruption):
        for frame in _frames(directory, FrameLocation(index, index, FILE_HEADER_BYTES), index, COPY_BYTES):
            return decode_frame(bytes(frame), directory.path, index, ENTRY).term == snapshot.term
    return False


def _frames(directory: ReplicaDirectory, place: FrameLocation, last_index: int, max_bytes: int) -> Iterator[memoryview]:
    path = directory.path_of(place.segment, SEGMENT_SUFFIX)
    with directory.open(path) as file:
        if place.offset == 0:
            check_header(SEGMENT, file, path)
        frames = FileFrameReader(file, path, place.offset or FILE_HEADER_BYTES, file.size(), max_bytes)
        for index in range(place.index, last_index + 1):
            yield frames.take_whole(index)
            if frames.offset - place.offset >= max_bytes:
                return
