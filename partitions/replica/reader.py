"""One replica's reads of its journal. Few run at once, so a file that hangs ties up few threads."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from outcome import Error, Outcome

from quorumlog.partitions.storage.errors import StorageError
from quorumlog.partitions.storage.frames import Corruption

from .host import Host

T = TypeVar("T")

MAX_RUNNING_READS = 4

Mend = Callable[[Corruption, Callable[[StorageError | None], None]], None]


class JournalReader:
    """A read that meets rot waits for `mend`, and runs again. An exception from a `done` goes to `fail`."""

    def __init__(self, host: Host, max_wait_s: float, mend: Mend, fail: Callable[[Exception], None]) -> None:
        self._host = host
        self._max_wait_s = max_wait_s
        self._mend = mend
        self._fail = fail
        self._running = 0
        self._progress_at_s = 0.0
        self._queued: deque[tuple[Callable[[], Any], Callable[[Outcome[Any]], None], Corruption | None]] = deque()

    def read(self, job: Callable[[], T], done: Callable[[Outcome[T]], None], mended: Corruption | None = None) -> None:
        now_s = self._host.clock.now()
        if self._running < MAX_RUNNING_READS:
            self._running, self._progress_at_s = self._running + 1, now_s
            self._host.disk.submit(job, partial(self._finished, job, done, mended))
        else:
            self._queued.append((job, done, mended))
            if now_s - self._progress_at_s > self._max_wait_s:
                self.abandon("its disk hangs")

    def abandon(self, why: str) -> None:
        """Fail the reads that have not begun."""
        queued, self._queued = self._queued, deque()
        for _, done, _ in queued:
            self._deliver(done, Error(StorageError(why)))

    def _finished(
        self, job: Callable[[], T], done: Callable[[Outcome[T]], None], mended: Corruption | None, result: Outcome[T]
    ) -> None:
        self._running -= 1
        if self._queued:
            self.read(*self._queued.popleft())
        if (
            not isinstance(result, Error)
            or not isinstance(rot := result.error, Corruption)
            or (mended is not None and mended.args == rot.args)
        ):
            self._deliver(done, result)
        else:
            self._mend(rot, lambda error: self._deliver(done, Error(error)) if error else self.read(job, done, rot))

    def _deliver(self, done: Callable[[Outcome[T]], None], result: Outcome[T]) -> None:
        try:
            done(result)
        except Exception as error:
            self._fail(error)
