"""Where each key's committed records are in one replica's log: a log-structured merge tree of sorted runs.

The newest runs are in memory. Together they become a file, and files of about one size are merged into a larger one.
Whatever a crash takes is made again from the log, so the index needs no manifest: its files' names say what they hold.
"""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath

from .disk import Disk
from .file_cache import CachedFile, FileCache
from .key_files import IndexDamaged, RunWriter, StoredRun
from .key_runs import ROW, IndexView, KeyRun, MemoryRun, due_for_merge, merged, next_rows

PREFIX = "keys"  # of the names of all its files, and of those of earlier versions
_NAME = re.compile(rf"{PREFIX}-([0-9]{{20}})-([0-9]{{20}})\.run")
_MERGE_STEP_ROWS = 16_384


class _Merge:
    """Writes the rows of adjacent runs to a new file, a step at a time. Meanwhile those runs serve the look-ups."""

    def __init__(self, runs: Sequence[KeyRun], file: CachedFile) -> None:
        self.runs = runs
        self.writer = RunWriter(file, runs[0].start_position, runs[-1].end_position, sum(run.count for run in runs))
        self._next_row: bytes | None = b""

    def advance(self, min_rows: int) -> bool:
        """Whether it has finished."""
        while self._next_row is not None and min_rows > 0:
            rows, self._next_row = next_rows(self.runs, self._next_row, max(1, _MERGE_STEP_ROWS // len(self.runs)))
            self.writer.write(sorted(rows), last=self._next_row is None)
            min_rows -= len(rows)
        self.writer.sync()  # at each step, so that no one sync has much to write
        return self._next_row is None


class KeyIndex:
    """Methods block, and run one at a time. They may raise OSError, or IndexDamaged, which calls for `discard`.

    `view` is replaced whole, so other threads may use it. A view whose files have since been merged raises OSError.
    """

    def __init__(self, disk: Disk, files: FileCache, directory: PurePath, committed_position: int) -> None:
        self.view = IndexView()
        self._disk = disk
        self._files = files
        self._directory = directory
        # Files that go further hold records which this log has lost in a crash, and a forced recovery could replace.
        self._trusted_position = committed_position
        self._opened = False
        self._stored: list[StoredRun] = []
        self._in_memory: list[KeyRun] = []
        self._merges: list[_Merge] = []  # of older runs first

    @property
    def unsaved_rows(self) -> int:
        return sum(run.count for run in self._in_memory)

    @property
    def merging(self) -> bool:
        return bool(self._merges)

    def open(self) -> None:
        """Take the fewest files that cover the log from its start with no gap, and delete the rest."""
        if self._opened:
            return
        self.close()  # whatever an attempt that failed has left open
        names = {name for name in self._disk.names(self._directory) if name.startswith(PREFIX)}
        spans = sorted((int(match[1]), int(match[2])) for name in names if (match := _NAME.fullmatch(name)))
        ends = {start: end for start, end in spans if start < end <= self._trusted_position}
        position = 0
        while end := ends.get(position):
            self._stored.append(self._load(position, end))
            position = end
        if unwanted := names - {run.file.path.name for run in self._stored}:
            for name in sorted(unwanted):
                self._disk.remove(self._directory / name)
            self._disk.sync_directory(self._directory)  # or a power cut could bring back one that is not trusted
        self._opened = True
        self._publish()
        self._plan_merge()

    def add(self, rows: list[bytes], end_position: int) -> None:
        """`rows` are those of the records between the old end position and the new."""
        runs = self._in_memory
        runs.append(MemoryRun(rows, self.view.end_position, end_position))
        if due := due_for_merge(runs):
            runs[-due:] = [merged(runs[-due:])]
        self._publish()

    def save(self) -> None:
        """Move the runs that are in memory to a file."""
        if self._in_memory:
            merge = _Merge(self._in_memory, self._create(self._in_memory))
            try:
                merge.advance(sys.maxsize)
            except OSError:
                self._abandon(merge.writer.file)
                raise
            self._stored.append(self._finish(merge))
            self._in_memory = []
            self._publish()
            self._plan_merge()

    def merge(self, added_rows: int) -> None:
        """Take each merge a step further. Each goes twice as fast as rows are added, so that runs do not pile up."""
        for merge in list(self._merges):
            try:
                if not merge.advance(1 + 2 * added_rows):
                    continue
                run = self._finish(merge)
            except (OSError, IndexDamaged):
                self._merges.remove(merge)  # it is planned again after the next `save`
                self._abandon(merge.writer.file)
                raise
            self._merges.remove(merge)
            replaced = [old for old in self._stored if old in merge.runs]
            first = self._stored.index(replaced[0])
            self._stored[first : first + len(replaced)] = [run]
            self._publish()
            for old in replaced:
                self._abandon(old.file)
            self._plan_merge()

    def reload(self) -> None:
        """Drop what is cached of its files, here and in the kernel, since that would hide damage from a check."""
        for run in self._stored:
            self._disk.evict(run.file.path)
            run.reload()

    def discard(self, position: int) -> None:
        """The next `open` keeps only the files that end by this position."""
        self._trusted_position = position
        self.close()

    def close(self) -> None:
        for file in [run.file for run in self._stored] + [merge.writer.file for merge in self._merges]:
            file.close()
        self._opened, self._stored, self._in_memory, self._merges = False, [], [], []
        self._publish()

    def _publish(self) -> None:
        self.view = IndexView((*self._stored, *self._in_memory))

    def _plan_merge(self) -> None:
        """Small runs are merged beside a long merge of older ones. None begins that could fill the disk."""
        busy_until = self._merges[-1].runs[-1].end_position if self._merges else 0
        free = [run for run in self._stored if run.start_position >= busy_until]
        if due := due_for_merge(free):
            runs = free[-due:]
            if self._disk.space(self._directory)[0] > 2 * ROW.size * sum(run.count for run in runs):
                self._merges.append(_Merge(runs, self._create(runs)))

    def _create(self, runs: Sequence[KeyRun]) -> CachedFile:
        path = self._path(runs[0].start_position, runs[-1].end_position).with_suffix(".unfinished")
        self._disk.open(path, create=True).close()
        return CachedFile(self._files, path)

    def _finish(self, merge: _Merge) -> StoredRun:
        """The file is synced, so no crash leaves a torn run under a real name. One may lose the name, harmlessly."""
        file, span = merge.writer.file, (merge.runs[0].start_position, merge.runs[-1].end_position)
        file.close()
        self._disk.rename(file.path, self._path(*span))
        return self._load(*span)

    def _abandon(self, file: CachedFile) -> None:
        file.close()
        with suppress(OSError):  # the next `open` deletes it
            self._disk.remove(file.path)

    def _load(self, start_position: int, end_position: int) -> StoredRun:
        file = CachedFile(self._files, self._path(start_position, end_position))
        try:
            return StoredRun(file, start_position, end_position)
        except BaseException:
            file.close()
            raise

    def _path(self, start_position: int, end_position: int) -> PurePath:
        return self._directory / f"{PREFIX}-{start_position:020}-{end_position:020}.run"
