"""A way to the brokers for each token, for listeners that pass tokens on and leave the checking to the brokers."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Generic, TypeVar

import trio

from ..protocol.errors import Unauthenticated
from ..protocol.handshake import TOKEN, Welcome
from .client.pool import Pool

W = TypeVar("W")


class Bearer(Generic[W]):
    way: W
    pool: Pool

    def __init__(self) -> None:
        self.opened = trio.Event()
        self.life = trio.CancelScope()
        self.askers = 0


class Bearers(Generic[W]):
    """Only ways that the brokers have accepted are kept, so strangers cannot make this grow."""

    def __init__(
        self, tasks: trio.Nursery, open_way: Callable[[str | None], AbstractAsyncContextManager[tuple[W, Pool]]]
    ) -> None:
        self._tasks = tasks
        self._open_way = open_way
        self._bearers: dict[str | None, Bearer[W]] = {}

    async def anonymous(self) -> Bearer[W]:
        """The one that has no token, whether or not the brokers will have it."""
        bearer = self._bearer(None)
        await bearer.opened.wait()
        return bearer

    async def reach(self, token: str | None, patience_s: float, *, hasty: bool = False) -> tuple[W, Welcome]:
        """Raises Unauthenticated or Unreachable. A cluster that has no tokens is reached by one way for all."""
        if token is not None and not (await self.anonymous()).pool.token_refused:
            with suppress(Unauthenticated):
                return await self._reach(None, patience_s, hasty)
        if token is not None and not TOKEN.fullmatch(token):
            raise Unauthenticated("the token is malformed: it must be up to 512 ASCII characters with no space")
        return await self._reach(token, patience_s, hasty)

    async def _reach(self, token: str | None, patience_s: float, hasty: bool) -> tuple[W, Welcome]:
        bearer = self._bearer(token)
        bearer.askers += 1
        try:
            await bearer.opened.wait()
            return bearer.way, (await bearer.pool.reach(patience_s, hasty=hasty)).welcome
        finally:
            bearer.askers -= 1
            if token is not None and not bearer.askers and not (bearer.opened.is_set() and bearer.pool.was_welcomed):
                self._bearers.pop(token).life.cancel()

    def _bearer(self, token: str | None) -> Bearer[W]:
        if token not in self._bearers:
            self._bearers[token] = Bearer()
            self._tasks.start_soon(self._host, token, self._bearers[token])
        return self._bearers[token]

    async def _host(self, token: str | None, bearer: Bearer[W]) -> None:
        with bearer.life:
            async with self._open_way(token) as (bearer.way, bearer.pool):
                bearer.opened.set()
                await trio.sleep_forever()
