"""One replica's files, read from end to end. Damage is noted, and whatever can still be read is."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from msgspec import Struct

from quorumlog.partitions.raft.entries import Entry
from quorumlog.partitions.replica.applier import Applier
from quorumlog.partitions.storage.directory import SEGMENT_SUFFIX, SNAPSHOT_SUFFIX, ReplicaDirectory
from quorumlog.partitions.storage.errors import StorageError
from quorumlog.partitions.storage.formats import BadBytes
from quorumlog.partitions.storage.recovery import Recovery
from quorumlog.partitions.storage.sidecars import Sidecars
from quorumlog.partitions.storage.watermarks import WatermarkSlot

from .dry_disk import DryDisk


class SegmentReport(Struct, frozen=True):
    """As far as it can be read."""

    file: str
    first_index: int
    last_index: int
    size_bytes: int


class ReplicaFiles:
    """Without a `slot` there is no watermark, so nothing says how much of the log has committed or must be there."""

    def __init__(self, directory: ReplicaDirectory, slot: WatermarkSlot | None) -> None:
        self.segments: list[SegmentReport] = []
        self.damage: dict[str, None] = {}
        self.torn = False  # it ends in a write that was never acknowledged, which the broker will trim
        self.watermark = slot.watermark if slot else None
        self._directory = directory
        self._slot = slot

    def replay(self, applier: Applier[Any]) -> None:
        """Check every file, and bring the machine as far as the log is whole and known to have committed."""
        directory, applied = self._directory, 0
        for index in directory.indexes(SNAPSHOT_SUFFIX):
            with self._noting():
                applier.restore(directory.read_snapshot(index).snapshot)
                applied = index
        for entry in self.entries():
            if entry.index == applied + 1 and (self.watermark is None or entry.index <= self.watermark.commit_index):
                with self._noting():
                    applier.apply(entry)
                    applied += 1
        if self._slot and not self.damage:  # what is left to find is what is missing
            with self._noting():
                journal, recovered = Recovery(directory, Sidecars(DryDisk()), self._slot).run(_ignore, _ignore)
                journal.close()
                self.damage |= dict.fromkeys(corruption.args[0] for corruption in recovered.damage)

    def entries(self) -> Iterator[Entry]:
        """After damage it goes on with the next segment."""
        watermark, self.segments = self.watermark, []
        indexes = [
            index for index in self._directory.indexes(SEGMENT_SUFFIX) if not watermark or index > watermark.start_index
        ]
        expected = watermark.start_index + 1 if watermark else None
        for first_index in indexes:
            if expected not in (None, first_index):
                self.damage[f"{self._directory.path} lacks the entries {expected}-{first_index - 1}"] = None
            expected = None
            segment = self._directory.segment(first_index, 0)
            with closing(segment.file), self._noting():
                try:
                    yield from segment.scan()
                    expected = segment.end.index
                except BadBytes:
                    if not (watermark and first_index == indexes[-1] and segment.end.index > watermark.last_index):
                        raise
                    self.torn = True
            end = segment.end
            self.segments.append(SegmentReport(segment.file.path.name, first_index, end.index - 1, end.offset))

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            self.damage[error.args[0]] = None


def _ignore(_: object) -> None:
    pass
