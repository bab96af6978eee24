"""Opens a replica's files after any kind of stop. It checks first, and changes them only once it can start."""

from collections.abc import Callable, Container
from itertools import zip_longest

from quorumlog.partitions.raft.entries import Entry, Snapshot, TermStart

from .bridging import scan_sealed
from .directory import SEGMENT_SUFFIX, SNAPSHOT_SUFFIX, ReplicaDirectory, StoredSnapshot
from .errors import Damaged, LostState
from .formats import FILE_HEADER_BYTES, SEGMENT
from .frames import BadSector, Corruption, check_header
from .journal import Journal, Recovered
from .segment import Segment
from .sidecars import Sidecars
from .watermarks import Watermark, WatermarkSlot


class NeedsCopy(Damaged):
    """The replica cannot start until this rot is mended from another's copy."""

    def __init__(self, rot: Corruption, directory: ReplicaDirectory, slot: WatermarkSlot, mark: Watermark) -> None:
        super().__init__(*rot.args)
        self.corruption = rot
        self.directory = directory
        self.slot = slot
        self.watermark = mark  # as far as the newest snapshot shows it to be, which may be further than the slot's


class Recovery:
    """`lost` are the indexes of entries of which no replica has a good copy."""

    def __init__(
        self, directory: ReplicaDirectory, sidecars: Sidecars, slot: WatermarkSlot, lost: Container[int] = ()
    ) -> None:
        self._directory = directory
        self._sidecars = sidecars
        self._slot = slot
        self._lost = lost
        self._mark = slot.watermark
        self._segments: list[Segment] = []
        self._tail: list[Entry] = []
        self._damage: list[Corruption] = []
        self._unmarked_offset = FILE_HEADER_BYTES  # where the last segment passes the mark

    def run(self, restore: Callable[[Snapshot], None], replay: Callable[[Entry], None]) -> tuple[Journal, Recovered]:
        try:
            return self._recover(restore, replay)
        except BaseException as error:
            for segment in self._segments:
                segment.file.close()
            if isinstance(error, FileNotFoundError):
                raise LostState(f"{error.filename} is missing") from error
            if isinstance(error, Corruption):
                raise NeedsCopy(error, self._directory, self._slot, self._mark) from error
            raise

    def _recover(
        self, restore: Callable[[Snapshot], None], replay: Callable[[Entry], None]
    ) -> tuple[Journal, Recovered]:
        directory = self._directory
        # A killed process leaves names that are visible and not yet durable, and what follows relies on them.
        directory.sync()
        if directory.truncations() < self._slot.truncations:
            # It may hold entries that a leader has since replaced, which the mark would pass off as committed.
            raise LostState(f"{directory.path} is an older copy, from before its log was last truncated")
        saved = self._slot.watermark
        directory.finish_cut(saved.start_index)
        snapshot_indexes = directory.indexes(SNAPSHOT_SUFFIX)
        stored = self._newest_snapshot(saved.start_index, snapshot_indexes)
        newest = stored.snapshot
        start_index = newest.index if stored.replaces_log else saved.start_index
        mark = self._mark = Watermark(
            start_index, max(saved.last_index, newest.index), max(saved.commit_index, newest.index)
        )

        restore(newest)
        first_indexes = [index for index in directory.indexes(SEGMENT_SUFFIX) if index > start_index]
        # Only a replacement that was cut short leaves a snapshot with no segment after it.
        if first_indexes or not stored.replaces_log or mark.last_index > newest.index:
            # A segment follows each snapshot, so these show which are missing.
            rolls = (index + 1 for index in (start_index, *snapshot_indexes) if start_index <= index <= newest.index)
            first_indexes = sorted({*first_indexes, *rolls})
        self._check_segments(first_indexes, newest.index, replay)
        start_term = newest.term if start_index == newest.index else self._start_term(start_index)
        kept = [segment.first_index - 1 for segment in self._segments if segment.first_index <= newest.index]
        for index in sorted(set(kept[1:]) - set(snapshot_indexes)):
            self._damage.append(Corruption.of_file(directory.path_of(index, SNAPSHOT_SUFFIX), "is missing"))

        if start_index != saved.start_index:
            self._slot.write_durably(mark)
        directory.remove_before(start_index)
        self._repair_end(newest.index)
        # The tail is durable now, and the replica is about to acknowledge it.
        last = self._segments[-1]
        mark = Watermark(start_index, last.end.index - 1, mark.commit_index, last.last_term)
        if mark != self._slot.watermark:
            self._slot.write(mark)

        journal = Journal(directory, self._sidecars, self._slot, self._segments, [*kept, newest.index])
        return journal, Recovered(start_index, start_term, self._terms(), mark.commit_index, self._tail, self._damage)

    def _newest_snapshot(self, start_index: int, indexes: list[int]) -> StoredSnapshot:
        """A damaged one is passed over. Replaying from an older one makes it again."""
        for index in reversed(indexes):
            try:
                if index > start_index:
                    return self._directory.read_snapshot(index)
            except Corruption:
                continue
        return self._directory.read_snapshot(start_index)

    def _start_term(self, start_index: int) -> int:
        try:
            return self._directory.read_snapshot(start_index).snapshot.term
        except Corruption as rot:
            self._damage.append(rot)
            # No term begins with an entry that opens a segment, except the first after the founding.
            return self._segments[0].terms[0].term if start_index > 1 else 0

    def _check_segments(self, first_indexes: list[int], snapshot_index: int, replay: Callable[[Entry], None]) -> None:
        position = 0
        for first_index, end_index in zip_longest(first_indexes, first_indexes[1:]):
            segment = self._directory.segment(first_index, position)
            self._segments.append(segment)
            try:
                if first_index > snapshot_index:
                    self._replay_segment(segment, end_index, replay)
                elif self._sidecars.load_outline(segment):
                    self._glance_at(segment)
                else:
                    scan_sealed(segment, self._directory.segment(end_index, 0), self._lost, self._term_before_last)
            except FileNotFoundError:
                raise self._cut_short(Corruption.of_file(segment.file.path, "is missing")) from None
            end, path, durable_index = segment.end, segment.file.path, (end_index or self._mark.last_index + 1) - 1
            if end.index <= durable_index:
                fault = (
                    f"the log ends at index {end.index - 1} in {path}, and it was durable up to index {durable_index}"
                )
                raise self._cut_short(Corruption(fault, path, end.index, end.offset))
            position = end.position

    def _term_before_last(self) -> int:
        """Of the entry before the segment that is being checked."""
        *earlier, last = self._segments
        if earlier:
            return earlier[-1].terms[-1].term
        return self._directory.read_snapshot(last.first_index - 1).snapshot.term

    def _glance_at(self, segment: Segment) -> None:
        """Its entries are checked only when they are read or scrubbed."""
        path = segment.file.path
        try:
            with self._directory.open(path) as file:
                check_header(SEGMENT, file, path)
                if file.size() < segment.end.offset:
                    raise Corruption.of_file(path, "is cut short")
        except Corruption as rot:
            self._damage.append(rot)

    def _cut_short(self, rot: Corruption) -> Damaged:
        """Of an entry that is not known to have committed, nothing is left to tell it from a rival at its index."""
        return rot if rot.index <= self._mark.commit_index else LostState(*rot.args)

    def _replay_segment(self, segment: Segment, end_index: int | None, replay: Callable[[Entry], None]) -> None:
        mark, self._unmarked_offset = self._mark, FILE_HEADER_BYTES
        try:
            for entry in segment.scan(end_index, self._lost):
                if entry.index <= mark.last_index:
                    self._unmarked_offset = segment.end.offset
                if entry.index <= mark.commit_index:
                    replay(entry)
                else:
                    self._tail.append(entry)
        except Corruption as rot:
            # A segment is synced before the next is made, so only the last can be torn.
            if end_index is not None or segment.end.index <= mark.last_index or isinstance(rot, BadSector):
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
