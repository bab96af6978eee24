"""How a task waits for what a callback is given."""

from typing import Generic, TypeVar

import trio

T = TypeVar("T")


class Future(Generic[T]):
    """Pass `set` as the callback, and await `get`."""

    def __init__(self) -> None:
        self.given = trio.Event()

    def set(self, value: T) -> None:
        self._value = value
        self.given.set()

    async def get(self) -> T:
        await self.given.wait()
        return self._value
