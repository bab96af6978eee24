"""Limits on connections: how many clients are connected, and how many connections are still in their handshake.

Brokers connect to the same port as clients, so both limits are built never to lock a broker out.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

from quorumlog.config.settings import ListenerSettings
from quorumlog.protocol.cluster import Problem
from quorumlog.protocol.errors import Unavailable
from quorumlog.protocol.limits import MIB
from quorumlog.runtime.budget import Budget
from quorumlog.runtime.problems import WARNING

MAX_HANDSHAKES = 1024
_SPARE_FOR_BROKERS = 64  # connections on which other brokers forward
_CURE = "share one client within each process, or raise max_connections"


class ConnectionLimit:
    """Shared by all the listeners of one event loop. `refusals` and `dropped_handshakes` feed the metrics."""

    def __init__(self, max_connections: int) -> None:
        self.max_connections = max_connections
        self.connections = 0
        self.refusals = 0
        self.dropped_handshakes = 0
        self._handshakes: dict[trio.CancelScope, None] = {}  # the oldest first

    @contextmanager
    def handshake(self) -> Iterator[trio.CancelScope]:
        """Count a handshake. At the limit, the oldest one is cancelled to make room.

        If the newest were refused instead, sockets that send nothing could keep everybody else out.
        """
        if len(self._handshakes) >= min(MAX_HANDSHAKES, self.max_connections + _SPARE_FOR_BROKERS):
            oldest = next(iter(self._handshakes))
            del self._handshakes[oldest]
            oldest.cancel()
            self.dropped_handshakes += 1
        with trio.CancelScope() as scope:
            self._handshakes[scope] = None
            try:
                yield scope
            finally:
                self._handshakes.pop(scope, None)

    def enter(self, *, forwarding: bool = False) -> None:
        """Count a client until `leave`. Raises Unavailable, with the reason, if there is no room for it."""
        if self.connections >= self.max_connections + (_SPARE_FOR_BROKERS if forwarding else 0):
            self.refusals += 1
            raise Unavailable(f"it has its limit of {self.max_connections:,} connections: {_CURE}")
        self.connections += 1

    def leave(self) -> None:
        self.connections -= 1

    def problems(self, broker: int) -> Iterator[Problem]:
        if self.connections >= self.max_connections:
            message = f"broker {broker} has its limit of {self.max_connections:,} connections, and refuses more"
            yield Problem("connection_limit", WARNING, message, _CURE, broker)


class Limits:
    """The memory budget and the connection limit of one process, from its settings."""

    def __init__(self, settings: ListenerSettings) -> None:
        self.budget = Budget(settings.memory_budget_mib * MIB)
        self.admission = ConnectionLimit(settings.max_connections or self.budget.connections)

    def problems(self, broker: int) -> list[Problem]:
        return [*self.budget.problems(broker), *self.admission.problems(broker)]
