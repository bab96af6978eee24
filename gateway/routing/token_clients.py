"""One client of the brokers per token, for listeners that pass tokens on and let the brokers check them."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Generic, TypeVar

import trio

from quorumlog.client.routing.pool import ConnectionPool
from quorumlog.net.handshake import TOKEN, Welcome
from quorumlog.protocol.errors import Unauthenticated

W = TypeVar("W")


class TokenClient(Generic[W]):
    """One token's `client` and its connections. Both are set once `opened` is."""

    client: W
    pool: ConnectionPool

    def __init__(self) -> None:
        self.opened = trio.Event()
        self.scope = trio.CancelScope()
        self.waiters = 0


class TokenClients(Generic[W]):
    """Keeps a client only if the brokers accepted its token, so that invalid tokens cannot fill memory."""

    def __init__(
        self,
        tasks: trio.Nursery,
        open_client: Callable[[str | None], AbstractAsyncContextManager[tuple[W, ConnectionPool]]],
    ) -> None:
        self._tasks = tasks
        self._open_client = open_client
        self._token_clients: dict[str | None, TokenClient[W]] = {}

    async def anonymous(self) -> TokenClient[W]:
        """The client that has no token. It is kept even if the brokers refuse it."""
        entry = self._entry_for(None)
        await entry.opened.wait()
        return entry

    async def reach(self, token: str | None, max_wait_s: float, *, fail_fast: bool = False) -> tuple[W, Welcome]:
        """Raises Unauthenticated or Unreachable. If the cluster has no tokens, all callers share one client."""
        if token is not None and not (await self.anonymous()).pool.token_refused:
            with suppress(Unauthenticated):
                return await self._reach(None, max_wait_s, fail_fast)
        if token is not None and not TOKEN.fullmatch(token):
            raise Unauthenticated("the token is malformed: it must be up to 512 ASCII characters with no space")
        return await self._reach(token, max_wait_s, fail_fast)

    async def _reach(self, token: str | None, max_wait_s: float, fail_fast: bool) -> tuple[W, Welcome]:
        entry = self._entry_for(token)
        entry.waiters += 1
        try:
            await entry.opened.wait()
            return entry.client, (await entry.pool.reach(max_wait_s, fail_fast=fail_fast)).welcome
        finally:
            entry.waiters -= 1
            if token is not None and not entry.waiters and not (entry.opened.is_set() and entry.pool.was_welcomed):
                self._token_clients.pop(token).scope.cancel()

    def _entry_for(self, token: str | None) -> TokenClient[W]:
        if token not in self._token_clients:
            self._token_clients[token] = TokenClient()
            self._tasks.start_soon(self._keep_open, token, self._token_clients[token])
        return self._token_clients[token]

    async def _keep_open(self, token: str | None, entry: TokenClient[W]) -> None:
        with entry.scope:
            async with self._open_client(token) as (entry.client, entry.pool):
                entry.opened.set()
                await trio.sleep_forever()
