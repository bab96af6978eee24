"""One replica's stored log. It carries out changes in an order that a crash at any point cannot corrupt."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import PurePath
from typing import TypeVar

from msgspec import Struct

from quorumlog.partitions.raft.entries import ApplicationEntry, Entry, Snapshot, TermStart
from quorumlog.partitions.raft.writes import AppendToLog, CompactLog, LogChange, ReplaceLog, SaveSnapshot, TruncateLog

from .directory import ReplicaDirectory, StoredSnapshot
from .errors import StorageError
from .frames import Corruption
from .segment import Gap, Point, Segment
from .sidecars import Sidecars
from .watermarks import Watermark, WatermarkSlot

T = TypeVar("T")

_RUN_BYTES = 4 * 1024 * 1024


class Recovered(Struct, frozen=True):
    start_index: int
    start_term: int
    terms: list[TermStart]  # of every entry after `start_index`
    commit_index: int  # the last entry that was replayed, or else the newest snapshot's
    tail: list[Entry]  # every entry after `commit_index`
    damage: list[Corruption] = []  # in files that the replica can start without


class SegmentSummary(Struct, frozen=True, gc=False):
    """The times are None if the segment has no ApplicationEntry."""

    first_index: int
    size_bytes: int
    first_append_ms: int | None
    last_append_ms: int | None
    end_position: int


class Journal:
    """Methods block. One `write` runs at a time, while any number of threads read committed entries."""

    def __init__(
        self,
        directory: ReplicaDirectory,
        sidecars: Sidecars,
        slot: WatermarkSlot,
        segments: Sequence[Segment],
        snapshot_indexes: Sequence[int],
    ) -> None:
        self._directory = directory
        self._sidecars = sidecars
        self._slot = slot
        self._commit_index = slot.watermark.commit_index
        # Readers take these without a lock, so they are replaced and never changed.
        self._snapshot_indexes = tuple(snapshot_indexes)
        self._segments: tuple[Segment, ...] = ()
        self._summaries: tuple[SegmentSummary, ...] = ()
        self._set_segments(*segments)
        self._sidecars_due = False
        self._cut: Snapshot | None = None
        self._writable = True
        self._closed = False
        self._save_sidecars()

    @property
    def path(self) -> PurePath:
        """Of the replica's directory, where others may keep files that they can make again."""
        return self._directory.path

    @property
    def segments(self) -> tuple[SegmentSummary, ...]:
        """Oldest first. It does not block."""
        return self._summaries

    @property
    def directory(self) -> ReplicaDirectory:
        return self._directory

    @property
    def slot(self) -> WatermarkSlot:
        return self._slot

    @property
    def snapshot_indexes(self) -> tuple[int, ...]:
        return self._snapshot_indexes

    def segment(self, first_index: int) -> Segment | None:
        """None if it has been dropped. It does not block."""
        segment = self._segment_from(first_index)
        return segment if segment and segment.first_index == first_index else None

    def gap(self, segment: Segment, index: int) -> Gap:
        dropped = Gap(0, 0, segment.end.index, segment.end.offset)
        return self._read(segment, partial(segment.gap, index=index)) or dropped

    def sidecar_is_intact(self, segment: Segment) -> bool:
        return self._sidecars.is_intact(segment)

    def rebuild_sidecar(self, segment: Segment) -> None:
        """Never at the same time as a `write`."""
        if not segment.file.closed:
            self._sidecars.make_again(segment)

    def plan_cut(self, snapshot: Snapshot | None) -> None:
        """Let the log be compacted to this snapshot from the middle of a sealed segment. It does not block."""
        self._cut = snapshot

    def can_start_at(self, first_index: int) -> bool:
        """It does not block."""
        return bool(self.segment(first_index) or (self._cut and self._cut.index + 1 == first_index))

    def write(self, changes: Sequence[LogChange], commit_index: int) -> None:
        """Make the changes durable. `commit_index` is of the log as they leave it.

        After an exception nobody knows what reached the disk, so the journal must be closed and opened again.
        """
        if self._closed or not self._writable:
            raise StorageError(f"the journal in {self._directory.path} has failed or is closed: open it again")
        self._writable = False
        entries: list[Entry] = []
        for change in changes:
            if isinstance(change, AppendToLog):
                entries += change.entries
                continue
            self._append(entries)
            entries = []
            match change:
                case TruncateLog(index):
                    self._truncate(index)
                case SaveSnapshot(snapshot):
                    self._save_snapshot(snapshot)
                case CompactLog(index):
                    self._compact(index)
                case ReplaceLog(snapshot):
                    self._replace(snapshot)
        self._append(entries)
        if self._sidecars_due:
            self._save_sidecars()
        self._commit_index = max(self._commit_index, min(commit_index, self._last_index))
        mark = Watermark(self._start_index, self._last_index, self._commit_index, self._segments[-1].last_term)
        if mark != self._slot.watermark:
            self._slot.write(mark)
        self._writable = True

    def read_entries(self, first_index: int, last_index: int, max_bytes: int) -> list[Entry]:
        """At least one entry, from one segment. None at all if `first_index` is no longer in the log."""
        segment = self._segment_from(first_index)
        if segment is None or first_index >= segment.end.index:
            return []
        entries = self._read(segment, lambda points: segment.read_entries(points, first_index, last_index, max_bytes))
        return entries or []

    def runs(self, index: int, end_index: int) -> Iterator[list[Entry]]:
        """All these entries, some at a time."""
        while index < end_index:
            if not (entries := self.read_entries(index, end_index - 1, _RUN_BYTES)):
                raise StorageError(f"entry {index} in {self.path} has been dropped, or the journal is closed")
            yield entries
            index += len(entries)

    def read_records(self, position: int, last_index: int, max_bytes: int) -> list[ApplicationEntry]:
        """Like `read_entries`, from the entry that holds `position`, and without the entries that have no records."""
        segments = self._segments
        place = bisect_right(segments, position, key=lambda segment: segment.end.position)
        if place == len(segments):
            return []
        segment = segments[place]
        entries = self._read(segment, lambda points: segment.read_records(points, position, last_index, max_bytes))
        return entries if entries and entries[0].lowest_position <= position else []

    def find_time(self, time_ms: int, first_index: int, last_index: int) -> ApplicationEntry | None:
        """The first entry with a record stamped at or after `time_ms`."""
        for segment in self._segments:
            in_range = first_index < segment.end.index and segment.first_index <= last_index
            if in_range and segment.end.newest_record_ms >= time_ms:
                search = partial(segment.find_time, time_ms=time_ms, last_index=last_index, first_index=first_index)
                if entry := self._read(segment, search):
                    return entry
                if segment not in self._segments and segment.file.closed:  # it has been cut, and the rest is in another
                    return self.find_time(time_ms, first_index, last_index)
        return None

    def read_snapshot(self, index: int) -> Snapshot | None:
        try:
            return self._directory.read_snapshot(index).snapshot if index in self._snapshot_indexes else None
        except Corruption:
            if index in self._snapshot_indexes:
                raise
            return None

    def close(self) -> None:
        self._closed = True
        self._snapshot_indexes = ()
        for segment in self._segments:
            segment.file.close()

    @property
    def _start_index(self) -> int:
        return self._segments[0].first_index - 1

    @property
    def _last_index(self) -> int:
        return self._segments[-1].end.index - 1

    def _segment_from(self, index: int) -> Segment | None:
        """The last that begins at or before `index`."""
        segments = self._segments
        place = bisect_right(segments, index, key=lambda segment: segment.first_index)
        return segments[place - 1] if place else None

    def _read(self, segment: Segment, read: Callable[[list[Point]], T]) -> T | None:
        """None if the segment has been dropped meanwhile."""
        try:
            had_points = bool(segment.points)
            points = self._sidecars.points(segment)
            if segment.points and not had_points:
                self._sidecars_due = True
            return read(points)
        except (OSError, StorageError) as error:
            if segment.file.closed:
                return None
            if isinstance(error, FileNotFoundError):
                raise Corruption.of_file(segment.file.path, "is missing") from None
            raise

    def _append(self, entries: list[Entry]) -> None:
        run: list[Entry] = []
        for expected_index, entry in enumerate(entries, self._last_index + 1):
            if entry.index != expected_index:
                raise ValueError(f"expected entry {expected_index}, and got entry {entry.index}")
            if isinstance(entry, ApplicationEntry) and entry.opens_segment:
                self._append_run(run)
                run = []
                if not (last := self._segments[-1]).empty:
                    self._set_segments(*self._segments, self._directory.create_segment(entry.index, last.end.position))
            run.append(entry)
        self._append_run(run)

    def _append_run(self, entries: list[Entry]) -> None:
        if entries:
            segment = self._segments[-1]
            segment.append(entries)
            self._summaries = (*self._summaries[:-1], _summary(segment))

    def _truncate(self, index: int) -> None:
        if index <= self._commit_index:
            raise ValueError(f"cannot truncate at {index}: entries up to {self._commit_index} are committed")
        if index > self._last_index:
            return
        self._slot.truncations = self._directory.count_truncation()
        # The mark goes first, or a crash would leave a log that looks as if it had lost entries.
        self._slot.write_durably(Watermark(self._start_index, index - 1, self._commit_index))
        # A segment goes with the entry that opened it, unless a snapshot has made its start final.
        while (last := self._segments[-1]).first_index >= index and last.first_index - 1 not in self._snapshot_indexes:
            self._set_segments(*self._segments[:-1])
            self._directory.remove_segment(last)
        if index < last.end.index:
            self._set_segments(*self._segments[:-1], last.truncated(index))

    def _save_snapshot(self, snapshot: Snapshot) -> None:
        if snapshot.index <= self._start_index or snapshot.index in self._snapshot_indexes:
            return
        if all(segment.first_index != snapshot.index + 1 for segment in reversed(self._segments)):
            raise ValueError(f"cannot save a snapshot at {snapshot.index}: the next entry does not open a segment")
        self._directory.save_snapshot(StoredSnapshot(snapshot, replaces_log=False))
        self._snapshot_indexes = tuple(sorted((*self._snapshot_indexes, snapshot.index)))
        self._commit_index = max(self._commit_index, snapshot.index)
        self._sidecars_due = True

    def _save_sidecars(self) -> None:
        """Only a segment that a snapshot covers gets one, since no truncation can make it the last segment again."""
        self._sidecars_due = False
        for segment in self._segments:
            if segment.points and segment.first_index <= self._snapshot_indexes[-1]:
                self._sidecars.save(segment)

    def _compact(self, index: int) -> None:
        if index <= self._start_index:
            return
        dropped = [segment for segment in self._segments if segment.first_index <= index]
        rest = []  # of a segment that is cut
        if index not in self._snapshot_indexes:
            if (cut := self._cut) is None or cut.index != index:
                raise ValueError(f"cannot start the log at {index}: no snapshot was saved there")
            rest.append(self._directory.prepare_cut(cut, self.runs(index + 1, dropped[-1].end.index)))
        self._slot.write_durably(
            Watermark(index, self._last_index, self._commit_index)
        )  # from here, recovery finishes it
        if rest:
            self._directory.finish_cut(index)
            self._sidecars_due = True
        self._snapshot_indexes = (index, *(kept for kept in self._snapshot_indexes if kept > index))
        self._set_segments(*rest, *self._segments[len(dropped) :])
        self._remove(dropped, index)

    def _replace(self, snapshot: Snapshot) -> None:
        index = snapshot.index
        if index <= self._commit_index:
            raise ValueError(f"cannot replace the log at {index}: entries up to {self._commit_index} are committed")
        # After this no old file is named for an index past the snapshot, so none can pass for part of the new log.
        # Entries up to it may have been acknowledged, and stay until the snapshot is durable.
        self._truncate(index + 1)
        self._directory.save_snapshot(StoredSnapshot(snapshot, replaces_log=True))  # from here, recovery finishes it
        self._slot.write_durably(Watermark(index, index, index))
        self._commit_index = index
        self._snapshot_indexes = (index,)
        self._remove(self._segments, index)
        self._set_segments(self._directory.create_segment(index + 1, position=0))

    def _remove(self, segments: Sequence[Segment], start_index: int) -> None:
        for segment in segments:
            segment.file.close()
        self._directory.remove_before(start_index)

    def _set_segments(self, *segments: Segment) -> None:
        self._segments = segments
        self._summaries = tuple(map(_summary, segments))


def _summary(segment: Segment) -> SegmentSummary:
    end = segment.end
    return SegmentSummary(segment.first_index, end.offset, end.first_append_ms, end.last_append_ms, end.position)
