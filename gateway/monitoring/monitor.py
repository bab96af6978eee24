"""Lets the HTTP thread ask for readiness and metrics, which only the broker's or gateway's own event loop may read."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

import trio

from quorumlog.protocol.errors import Unavailable
from quorumlog.runtime.metrics import METRICS

from .metrics import Sample

T = TypeVar("T")

LOOP_MAX_WAIT_S = 5.0
_READY_MAX_WAIT_S = 0.5  # Kubernetes gives a probe one second
_POLL_S = 0.05
_TICK_S = 0.1
_LOGGED_STALL_S = 0.5
_SAMPLES_AT_ONCE = 500  # before heartbeats get a turn

logger = logging.getLogger(__name__)


class Monitor:
    """Keep `run` going on the broker's or gateway's event loop, whose stalls it also measures.

    `objection` returns why the process is not ready, or None. It and `samples` are called only on that loop.
    """

    def __init__(
        self, objection: Callable[[], str | None], samples: Callable[[], Iterable[Sample]], data: Path | None = None
    ) -> None:
        self.data = data
        self._objection = objection
        self._samples = samples
        self._loop: trio.lowlevel.TrioToken | None = None
        self._callers = trio.CapacityLimiter(8)  # a loop that hangs keeps each caller's thread

    async def run(self) -> None:
        self._loop = trio.lowlevel.current_trio_token()
        while True:
            due_s = trio.current_time() + _TICK_S
            await trio.sleep_until(due_s)
            delay_s = max(0.0, trio.current_time() - due_s)
            METRICS.loop_delays.add(delay_s)
            if delay_s >= _LOGGED_STALL_S:
                logger.warning("the event loop stalled for %.1f s: check the CPU, swap and any validator", delay_s)

    # For the HTTP thread. Each raises Unavailable with the reason.

    async def check_health(self) -> None:
        await self._on_loop(trio.lowlevel.checkpoint)

    async def check_readiness(self) -> None:
        if objection := await self._on_loop(self._lasting_objection):
            raise Unavailable(objection)

    async def samples(self) -> list[Sample]:
        return await self._on_loop(self._collect)

    async def _on_loop(self, function: Callable[[], Awaitable[T]]) -> T:
        if self._loop is None:
            raise Unavailable("the process is starting")
        call = partial(trio.from_thread.run, function, trio_token=self._loop)
        with trio.move_on_after(LOOP_MAX_WAIT_S):
            return await trio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=self._callers)
        raise Unavailable(f"the event loop has not answered for {LOOP_MAX_WAIT_S:g} s: restart the process")

    async def _lasting_objection(self) -> str | None:
        """Why the process is not ready, ignoring a reason that goes away within _READY_MAX_WAIT_S."""
        deadline_s = trio.current_time() + _READY_MAX_WAIT_S
        while (objection := self._objection()) and trio.current_time() < deadline_s:
            await trio.sleep(_POLL_S)
        return objection

    async def _collect(self) -> list[Sample]:
        collected: list[Sample] = []
        samples = iter(self._samples())
        while some := list(islice(samples, _SAMPLES_AT_ONCE)):
            collected += some
            await trio.lowlevel.checkpoint()
        return collected
