"""Group commit: one disk job at a time, which covers every change that arrived during the last."""

from collections.abc import Callable
from functools import partial

from outcome import Outcome

from .disk import Disk
from .journal.journal import Journal
from .raft.writes import LogChange

Finished = Callable[[int, Outcome[None]], None]


class JournalWriter:
    """`finished` gets the id of the newest write that a job covered. The owner then calls `release`."""

    def __init__(self, disk: Disk, journal: Journal, commit_index: int, finished: Finished) -> None:
        self.busy = False
        self.recorded_commit_index = commit_index
        self._disk = disk
        self._journal = journal
        self._finished = finished
        self._changes: list[LogChange] = []
        self._write_id = 0

    def add(self, change: LogChange, write_id: int | None = None) -> None:
        self._changes.append(change)
        self._write_id = write_id or self._write_id

    def flush(self, commit_index: int, *, even_if_empty: bool = False) -> None:
        """Every change up to `commit_index` must have been added, or the journal would take a stale tail for it."""
        if not self.busy and (self._changes or even_if_empty):
            changes, self._changes = self._changes, []
            self.busy = True
            self.recorded_commit_index = commit_index
            job = partial(self._journal.write, changes, commit_index)
            self._disk.submit(job, partial(self._finished, self._write_id))

    def release(self) -> None:
        self.busy = False
