"""Group commit: one disk job at a time, which covers every change that arrived during the last."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from outcome import Error, Outcome

from quorumlog.partitions.raft.writes import LogChange
from quorumlog.partitions.storage.disk import Disk
from quorumlog.partitions.storage.errors import StorageError
from quorumlog.partitions.storage.journal import Journal

T = TypeVar("T")

Finished = Callable[[int, Outcome[None]], None]


class JournalWriter:
    """`finished` gets the id of the newest write that a job covered.

    `submit` takes any other job that must have the files to itself. `wake` says that `flush` may have work.
    """

    def __init__(
        self, disk: Disk, journal: Journal, commit_index: int, finished: Finished, wake: Callable[[], None]
    ) -> None:
        self.busy = False
        self.recorded_commit_index = commit_index
        self._disk = disk
        self._journal = journal
        self._finished = finished
        self._wake = wake
        self._changes: list[LogChange] = []
        self._chores: list[tuple[Callable[[], Any], Callable[[Outcome[Any]], None]]] = []
        self._stopped = False
        self._write_id = 0

    def add(self, change: LogChange, write_id: int | None = None) -> None:
        self._changes.append(change)
        self._write_id = write_id or self._write_id

    def submit(self, job: Callable[[], T], done: Callable[[Outcome[T]], None]) -> None:
        self._chores.append((job, done))
        if self._stopped:
            self.stop()
        self._wake()

    def stop(self) -> None:
        self._stopped = True
        while self._chores:
            self._chores.pop()[1](Error(StorageError("the replica is being closed")))

    def flush(self, commit_index: int, *, even_if_empty: bool = False) -> None:
        """Every change up to `commit_index` must have been added, or the journal would take a stale tail for it."""
        if self._chores and not self.busy:
            self.busy = True
            chore, done = self._chores.pop(0)
            self._disk.submit(chore, partial(self._chore_finished, done))
        elif not self.busy and (self._changes or even_if_empty):
            changes, self._changes = self._changes, []
            self.busy = True
            self.recorded_commit_index = commit_index
            job = partial(self._journal.write, changes, commit_index)
            self._disk.submit(job, partial(self._write_finished, self._write_id))

    def _write_finished(self, write_id: int, result: Outcome[None]) -> None:
        self.busy = False
        self._finished(write_id, result)

    def _chore_finished(self, done: Callable[[Outcome[T]], None], result: Outcome[T]) -> None:
        self.busy = False
        self._wake()
        done(result)
