"""Each request's client bears that request's own token, so the brokers check its rights as they do anyone's."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

import trio

from ...protocol.errors import Forbidden
from ..bearers import Bearers
from ..client.async_client import AsyncClient
from ..client.pool import Pool
from ..client.surroundings import Surroundings

# These tell nothing of any topic, and get no client. Every other path needs a token, if the cluster has tokens.
PUBLIC_PATHS = ("/", "/health", "/ready", "/openapi.json")
PUBLIC_FOLDER = "/dashboard/"
# This names every topic, and is answered by the process itself, so it needs a token that monitors.
METRICS_PATH = "/metrics"

_METRICS_PATIENCE_S = 3.0

CLIENT: ContextVar[AsyncClient] = ContextVar("client")


def is_public(path: str) -> bool:
    return path in PUBLIC_PATHS or path.startswith(PUBLIC_FOLDER)


class Clients:
    """`known_open` says that the cluster has no tokens, which a gateway must ask the brokers to know."""

    def __init__(
        self, tasks: trio.Nursery, servers: str, timeout_s: float, surroundings: Surroundings, *, known_open: bool
    ) -> None:
        self._servers = servers
        self._timeout_s = timeout_s
        self._surroundings = surroundings
        self._known_open = known_open
        self._bearers = Bearers(tasks, self._open)

    async def admit(self, path: str, authorization: str | None) -> AsyncClient | None:
        """Raises Unauthenticated, Forbidden or Unavailable."""
        if is_public(path):
            return None
        scheme, _, rest = (authorization or "").partition(" ")
        token = rest.strip() if scheme.lower() == "bearer" else None
        anonymous = await self._bearers.anonymous()
        # Its own requests will be refused if they must be. What needs no broker is answered even in an outage.
        if self._known_open or (token is None and path != METRICS_PATH and not anonymous.pool.token_refused):
            return anonymous.way
        patience_s = _METRICS_PATIENCE_S if path == METRICS_PATH else self._timeout_s
        client, welcome = await self._bearers.reach(token or None, patience_s)
        if path == METRICS_PATH and not welcome.monitors:
            raise Forbidden("this token may not see metrics: give it monitor = true in the brokers' token file")
        return client

    @asynccontextmanager
    async def _open(self, token: str | None) -> AsyncIterator[tuple[AsyncClient, Pool]]:
        async with AsyncClient._create(self._servers, self._timeout_s, self._surroundings.bearing(token)) as client:
            yield client, client._core.router.pool


@contextmanager
def acting_as(client: AsyncClient | None) -> Iterator[None]:
    """Within it, `Service.client` is this one."""
    mark = CLIENT.set(client) if client else None
    try:
        yield
    finally:
        if mark:
            CLIENT.reset(mark)
