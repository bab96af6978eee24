"""Keeps an unexpected exception in a broker's background work from ending the broker."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from quorumlog.protocol.cluster import Problem

from .clock import Clock
from .problems import WARNING

_SHOWN_S = 60.0  # how long a failure stays in `status`, and how often one that goes on is logged

logger = logging.getLogger(__name__)


class ErrorBoundary:
    """Catches such exceptions, logs them and shows them in `status`. `work` is a name such as "moving orders/0"."""

    def __init__(self, clock: Clock, pause_s: float) -> None:
        self._clock = clock
        self._pause_s = pause_s
        self._failures: dict[str, tuple[float, str]] = {}  # by work: when it was last logged, and the error

    @contextmanager
    def step(self, work: str, on_failure: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Report and swallow an exception from the block. Trying again is up to the caller."""
        try:
            yield
        except Exception as error:
            self.report(work, error)
            on_failure()

    async def keep_running(self, work: str, run: Callable[[], Awaitable[object]]) -> None:
        """Call `run` until it returns, with a pause after each exception."""
        while True:
            with self.step(work):
                await run()
                return
            await self._clock.sleep(self._pause_s)

    def report(self, work: str, error: Exception) -> None:
        self._forget_old()
        if work not in self._failures:
            self._failures[work] = self._clock.now(), repr(error)
            logger.error("%s has failed", work, exc_info=error)

    def problems(self) -> Iterator[Problem]:
        self._forget_old()
        for work, (_, error) in self._failures.items():
            cure = "report it as a bug, with the broker's log; the broker goes on, and tries again"
            yield Problem("internal_error", WARNING, f"{work} has failed: unexpected {error}", cure)

    def _forget_old(self) -> None:
        since_s = self._clock.now() - _SHOWN_S
        while self._failures and self._failures[oldest := next(iter(self._failures))][0] < since_s:
            del self._failures[oldest]
