"""Waiting on asyncio or trio, for the paths that cannot afford anyio's search for the running loop at each call."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any, Protocol

import anyio


class LoopFuture(Protocol):
    """The part of asyncio's Future that is used here. Awaiting one that is done does not yield to the loop."""

    def done(self) -> bool: ...

    def set_result(self, result: Any, /) -> None: ...

    def __await__(self) -> Generator[Any, None, Any]: ...


class _EventFuture:
    """A LoopFuture for trio, which has none."""

    def __init__(self, new_event: Callable[[], anyio.Event]) -> None:
        self._event = new_event()

    def done(self) -> bool:
        return self._event.is_set()

    def set_result(self, result: Any, /) -> None:
        self._result = result
        self._event.set()

    def __await__(self) -> Generator[Any, None, Any]:
        if not self._event.is_set():
            yield from self._event.wait().__await__()
        return self._result


def future_maker() -> Callable[[], LoopFuture]:
    """A function that makes futures for the running event loop."""
    token = anyio.lowlevel.current_token()
    return getattr(token.native_token, "create_future", None) or partial(_EventFuture, token.backend_class.create_event)


def resolve(future: LoopFuture, outcome: object) -> None:
    if not future.done():  # asyncio cancels it before the waiter can give up
        future.set_result(outcome)


class Parking:
    """Where one task waits for work. `unpark` does nothing unless it is there, so it must look for work first."""

    def __init__(self) -> None:
        self._new_future = future_maker()
        self._future: LoopFuture | None = None

    def park(self) -> LoopFuture:
        self._future = self._new_future()
        return self._future

    def unpark(self) -> None:
        if (future := self._future) is not None:
            self._future = None
            resolve(future, None)
