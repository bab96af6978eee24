"""Opens a replica's files after any kind of stop. It checks first, and repairs only once nothing durable is missing."""

from collections.abc import Callable

from ..raft.entries import Entry, Snapshot, TermStart
from .directory import SEGMENT_SUFFIX, SNAPSHOT_SUFFIX, ReplicaDirectory
from .errors import Damaged, Forgotten
from .formats import FILE_HEADER_BYTES, BadBytes
from .journal import Journal, Recovered
from .marks import Mark, MarkSlot
from .segment import Segment
from .sidecars import Sidecars


class Recovery:
    def __init__(self, directory: ReplicaDirectory, sidecars: Sidecars, slot: MarkSlot) -> None:
        self._directory = directory
        self._sidecars = sidecars
        self._slot = slot
        self._segments: list[Segment] = []
        self._tail: list[Entry] = []
        self._unmarked_offset = FILE_HEADER_BYTES  # where the last segment passes the mark

    def run(self, restore: Callable[[Snapshot], None], replay: Callable[[Entry], None]) -> tuple[Journal, Recovered]:
        try:
            return self._recover(restore, replay)
        except BaseException as error:
            for segment in self._segments:
                segment.file.close()
            if isinstance(error, FileNotFoundError):
                raise Forgotten(f"{error.filename} is missing") from error
            if isinstance(error, Damaged):
                raise Forgotten(*error.args) from error
            raise

    def _recover(
        self, restore: Callable[[Snapshot], None], replay: Callable[[Entry], None]
    ) -> tuple[Journal, Recovered]:
        directory = self._directory
        # A killed process leaves names that are visible and not yet durable, and what follows relies on them.
        directory.sync()
        saved = self._slot.mark
        snapshot_indexes = directory.indexes(SNAPSHOT_SUFFIX)
        stored = directory.read_snapshot(max([saved.start_index, *snapshot_indexes]))
        newest = stored.snapshot
        start = newest
        if not stored.replaces_log and newest.index != saved.start_index:
            start = directory.read_snapshot(saved.start_index).snapshot
        mark = Mark(start.index, max(saved.last_index, newest.index), max(saved.commit_index, newest.index))

        restore(newest)
        first_indexes = [index for index in directory.indexes(SEGMENT_SUFFIX) if index > start.index]
        # Only a replacement that was cut short leaves a snapshot with no segment after it.
        if newest.index + 1 not in first_indexes and (first_indexes or not stored.replaces_log):
            raise Damaged(f"{directory.path_of(newest.index + 1, SEGMENT_SUFFIX)} is missing")
        self._check_segments(first_indexes, newest.index, mark, replay)

        if start.index != saved.start_index:
            self._slot.write_durably(mark)
        directory.remove_before(start.index)
        self._repair_end(newest.index)
        # The tail is durable now, and the replica is about to acknowledge it.
        mark = Mark(start.index, self._segments[-1].end.index - 1, mark.commit_index)
        if mark != self._slot.mark:
            self._slot.write(mark)

        kept = [index for index in snapshot_indexes if index >= start.index]
        journal = Journal(directory, self._sidecars, self._slot, self._segments, kept)
        return journal, Recovered(start.index, start.term, self._terms(), mark.commit_index, self._tail)

    def _check_segments(
        self, first_indexes: list[int], snapshot_index: int, mark: Mark, replay: Callable[[Entry], None]
    ) -> None:
        next_index, position = mark.start_index + 1, 0
        for first_index in first_indexes:
            if first_index != next_index:
                raise Damaged(f"the log in {self._directory.path} goes from index {next_index - 1} to {first_index}")
            segment = self._directory.segment(first_index, position)
            self._segments.append(segment)
            if first_index > snapshot_index:
                self._replay_segment(segment, mark, replay, last=first_index == first_indexes[-1])
            elif not self._sidecars.load_outline(segment):
                segment.scan_all()
            next_index, position = segment.end.index, segment.end.position
        if next_index <= mark.last_index:
            raise Damaged(
                f"the log in {self._directory.path} ends at index {next_index - 1},"
                f" and it was durable up to index {mark.last_index}"
            )

    def _replay_segment(self, segment: Segment, mark: Mark, replay: Callable[[Entry], None], *, last: bool) -> None:
        self._unmarked_offset = FILE_HEADER_BYTES
        try:
            for entry in segment.scan():
                if entry.index <= mark.last_index:
                    self._unmarked_offset = segment.end.offset
                if entry.index <= mark.commit_index:
                    replay(entry)
                else:
                    self._tail.append(entry)
        except BadBytes:
            # A segment is synced before the next is made, so only the last can be torn.
            if not last or segment.end.index <= mark.last_index:
                raise

    def _repair_end(self, snapshot_index: int) -> None:
        if not self._segments:
            self._segments.append(self._directory.create_segment(snapshot_index + 1, position=0))
        elif (last := self._segments[-1]).empty and last.first_index != snapshot_index + 1:
            # The entry that opened it is gone, and the one that takes its index may not open a segment.
            self._directory.remove_segment(self._segments.pop())
        else:
            last.rewrite(self._unmarked_offset)

    def _terms(self) -> list[TermStart]:
        terms: list[TermStart] = []
        for segment in self._segments:
            for run in segment.terms:
                if not terms or terms[-1].term != run.term:
                    terms.append(run)
        return terms
