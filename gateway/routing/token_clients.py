"""A way to the brokers for each token, for listeners that pass tokens on and leave the checking to the brokers."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Generic, TypeVar

import trio

from quorumlog.client.routing.pool import ConnectionPool
from quorumlog.net.handshake import TOKEN, Welcome
from quorumlog.protocol.errors import Unauthenticated

W = TypeVar("W")


class TokenClient(Generic[W]):
    way: W
    pool: ConnectionPool

    def __init__(self) -> None:
        self.opened = trio.Event()
        self.life = trio.CancelScope()
        self.askers = 0


class TokenClients(Generic[W]):
    """Only ways that the brokers have accepted are kept, so strangers cannot make this grow."""

    def __init__(
        self,
        tasks: trio.Nursery,
        open_way: Callable[[str | None], AbstractAsyncContextManager[tuple[W, ConnectionPool]]],
    ) -> None:
        self._tasks = tasks
        self._open_way = open_way
        self._token_clients: dict[str | None, TokenClient[W]] = {}

    async def anonymous(self) -> TokenClient[W]:
        """The one that has no token, whether or not the brokers will have it."""
        bearer = self._bearer(None)
        await bearer.opened.wait()
        return bearer

    async def reach(self, token: str | None, max_wait_s: float, *, fail_fast: bool = False) -> tuple[W, Welcome]:
        """Raises Unauthenticated or Unreachable. A cluster that has no tokens is reached by one way for all."""
        if token is not None and not (await self.anonymous()).pool.token_refused:
            with suppress(Unauthenticated):
                return await self._reach(None, max_wait_s, fail_fast)
        if token is not None and not TOKEN.fullmatch(token):
            raise Unauthenticated("the token is malformed: it must be up to 512 ASCII characters with no space")
        return await self._reach(token, max_wait_s, fail_fast)

    async def _reach(self, token: str | None, max_wait_s: float, fail_fast: bool) -> tuple[W, Welcome]:
        bearer = self._bearer(token)
        bearer.askers += 1
        try:
            await bearer.opened.wait()
            return bearer.way, (await bearer.pool.reach(max_wait_s, fail_fast=fail_fast)).welcome
        finally:
            bearer.askers -= 1
            if token is not None and not bearer.askers and not (bearer.opened.is_set() and bearer.pool.was_welcomed):
                self._token_clients.pop(token).life.cancel()

    def _bearer(self, token: str | None) -> TokenClient[W]:
        if token not in self._token_clients:
            self._token_clients[token] = TokenClient()
            self._tasks.start_soon(self._host, token, self._token_clients[token])
        return self._token_clients[token]

    async def _host(self, token: str | None, bearer: TokenClient[W]) -> None:
        with bearer.life:
            async with self._open_way(token) as (bearer.way, bearer.pool):
                bearer.opened.set()
                await trio.sleep_forever()
