"""Forwards requests to other brokers. It never retries, because only the client knows whether a retry is safe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import trio

from quorumlog.net.connection import Connection
from quorumlog.net.handshake import ClientHello, Refused, Welcome
from quorumlog.net.stream import Connect
from quorumlog.partitions.replica.request_errors import confined
from quorumlog.protocol.addresses import Address
from quorumlog.protocol.errors import ProtocolError
from quorumlog.protocol.replies import Abandon, Code, Failure, Respond
from quorumlog.protocol.requests import Request
from quorumlog.runtime.clock import Clock
from quorumlog.runtime.metrics import METRICS


class _Queued:
    """A request that waits for the connection to its broker to open."""

    def __init__(self, request: Request, respond: Respond) -> None:
        self.request = request
        self.respond = respond
        self.abandoned = False
        self.cancel: Abandon | None = None

    def abandon(self) -> None:
        self.abandoned = True
        if self.cancel:
            self.cancel()


@dataclass(eq=False, repr=False)
class Forwarder:
    """One connection to each broker carries everything, so every producer's batches stay in order."""

    _addresses_of: Callable[[int], Sequence[Address]]
    _me: Welcome
    _connect: Connect
    _clock: Clock
    _tasks: trio.Nursery
    _max_unsent_bytes: int

    def __post_init__(self) -> None:
        self._connections: dict[int, Connection] = {}
        self._dialling: dict[int, list[_Queued]] = {}

    def forward(self, broker: int, request: Request, respond: Respond) -> Abandon | None:
        if (connection := self._connections.get(broker)) and not connection.closed:
            if connection.unsent_bytes > self._max_unsent_bytes:  # requests stay queued after their clients leave
                METRICS.slow_broker_refusals += 1
                respond(Failure(Code.UNAVAILABLE, f"leader {broker} is not keeping up with broker {self._me.broker}"))
                return None
            return partial(connection.cancel, connection.call(request, respond))
        if broker not in self._dialling:
            self._dialling[broker] = []
            self._tasks.start_soon(self._run_connection, broker)
        queued = _Queued(request, respond)
        self._dialling[broker].append(queued)
        return queued.abandon

    async def _run_connection(self, broker: int) -> None:
        """Connect to the broker, send the requests that queued up meanwhile, and run the connection until it closes."""
        connection = await self._dial(broker)
        for queued in self._dialling.pop(broker):
            if queued.abandoned:
                continue
            if connection is None:
                queued.respond(Failure(Code.UNAVAILABLE, f"broker {self._me.broker} cannot reach leader {broker}"))
            else:
                with confined(queued.respond):
                    queued.cancel = partial(connection.cancel, connection.call(queued.request, queued.respond))
        if connection is not None:
            self._connections[broker] = connection
            await connection.run()

    async def _dial(self, broker: int) -> Connection | None:
        hello = ClientHello(self._me.cluster_id, forwarding=True)
        timeout_scope = partial(self._clock.fail_after, self._me.silence_ms / 1000)
        for address in self._addresses_of(broker):
            try:
                connection = await Connection.open(self._connect, address, hello, timeout_scope)
            except (OSError, ProtocolError, Refused):
                continue
            if connection.welcome.broker == broker:
                return connection
            connection.close()
            await connection.run()  # which now only releases the socket
        return None
