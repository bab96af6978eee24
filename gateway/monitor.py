"""The HTTP thread's window on its broker or gateway, whose state only that one's own event loop may touch."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import trio

from ..protocol.errors import Unavailable

T = TypeVar("T")

LOOP_PATIENCE_S = 5.0
_READY_PATIENCE_S = 0.5  # Kubernetes gives a probe one second
_POLL_S = 0.05


class Monitor:
    """Keep `run` going on the watched loop. `objection` is called there, and says why it is not ready."""

    def __init__(self, objection: Callable[[], str | None]) -> None:
        self._objection = objection
        self._loop: trio.lowlevel.TrioToken | None = None
        self._callers = trio.CapacityLimiter(8)  # a loop that hangs keeps each caller's thread

    async def run(self) -> None:
        self._loop = trio.lowlevel.current_trio_token()

    # For the HTTP thread. Each raises Unavailable with the reason.

    async def check_health(self) -> None:
        await self._on_loop(trio.lowlevel.checkpoint)

    async def check_readiness(self) -> None:
        if objection := await self._on_loop(self._lasting_objection):
            raise Unavailable(objection)

    async def _on_loop(self, function: Callable[[], Awaitable[T]]) -> T:
        if self._loop is None:
            raise Unavailable("the process is starting")
        call = partial(trio.from_thread.run, function, trio_token=self._loop)
        with trio.move_on_after(LOOP_PATIENCE_S):
            return await trio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=self._callers)
        raise Unavailable(f"the event loop has not answered for {LOOP_PATIENCE_S:g} s: restart the process")

    async def _lasting_objection(self) -> str | None:
        deadline_s = trio.current_time() + _READY_PATIENCE_S
        while (objection := self._objection()) and trio.current_time() < deadline_s:
            await trio.sleep(_POLL_S)
        return objection
