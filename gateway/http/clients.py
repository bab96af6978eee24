"""Picks the client for each HTTP request. It carries the request's own token, so the brokers check the rights."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

import trio

from quorumlog.client.async_client import AsyncClient
from quorumlog.client.dependencies import ClientDependencies
from quorumlog.client.internal import embedded_client, pool_of
from quorumlog.client.routing.pool import ConnectionPool
from quorumlog.gateway.routing.token_clients import TokenClients
from quorumlog.protocol.errors import Forbidden

# These reveal no topic, and get no client. Every other path needs a token, if the cluster has tokens.
PUBLIC_PATHS = ("/", "/health", "/ready", "/openapi.json")
PUBLIC_FOLDER = "/dashboard/"
# This names every topic, and is answered by the process itself, so it needs a token that monitors.
METRICS_PATH = "/metrics"

_METRICS_MAX_WAIT_S = 3.0

CLIENT: ContextVar[AsyncClient] = ContextVar("client")


def is_public(path: str) -> bool:
    return path in PUBLIC_PATHS or path.startswith(PUBLIC_FOLDER)


class Clients:
    """One `AsyncClient` for each token. `known_open` means that the cluster is known to have no tokens.

    A broker knows that from its own settings. A standalone gateway must ask the brokers.
    """

    def __init__(
        self, tasks: trio.Nursery, servers: str, timeout_s: float, dependencies: ClientDependencies, *, known_open: bool
    ) -> None:
        self._servers = servers
        self._timeout_s = timeout_s
        self._dependencies = dependencies
        self._known_open = known_open
        self._token_clients = TokenClients(tasks, self._open)

    async def admit(self, path: str, authorization: str | None) -> AsyncClient | None:
        """The client for a request, or None on a public path. Raises Unauthenticated, Forbidden or Unavailable."""
        if is_public(path):
            return None
        scheme, _, rest = (authorization or "").partition(" ")
        token = rest.strip() if scheme.lower() == "bearer" else None
        anonymous = await self._token_clients.anonymous()
        # The brokers check each request anyway. Not asking now lets routes that need no broker work in an outage.
        if self._known_open or (token is None and path != METRICS_PATH and not anonymous.pool.token_refused):
            return anonymous.client
        max_wait_s = _METRICS_MAX_WAIT_S if path == METRICS_PATH else self._timeout_s
        client, welcome = await self._token_clients.reach(token or None, max_wait_s)
        if path == METRICS_PATH and not welcome.monitors:
            raise Forbidden("this token may not see metrics: give it monitor = true in the brokers' token file")
        return client

    @asynccontextmanager
    async def _open(self, token: str | None) -> AsyncIterator[tuple[AsyncClient, ConnectionPool]]:
        async with embedded_client(self._servers, self._timeout_s, self._dependencies.with_token(token)) as client:
            yield client, pool_of(client)


@contextmanager
def acting_as(client: AsyncClient | None) -> Iterator[None]:
    """Make this the client that `HttpService.client` returns, within the block."""
    previous = CLIENT.set(client) if client else None
    try:
        yield
    finally:
        if previous:
            CLIENT.reset(previous)
