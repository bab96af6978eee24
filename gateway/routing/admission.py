"""Who gets in: a count of clients, and a bound on connections that have yet to say who they are.

Other brokers use the same port as clients, so neither limit can shut them out.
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
    """One for all the listeners of an event loop. `refusals` and `dropped_handshakes` count pushback."""

    def __init__(self, max_connections: int) -> None:
        self.max_connections = max_connections
        self.connections = 0
        self.refusals = 0
        self.dropped_handshakes = 0
        self._handshakes: dict[trio.CancelScope, None] = {}  # the oldest first

    @contextmanager
    def handshake(self) -> Iterator[trio.CancelScope]:
        """One too many cancels the oldest. Refusing the newest would let silent sockets keep out everybody else."""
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
    """What one process's settings allow its clients."""

    def __init__(self, settings: ListenerSettings) -> None:
        self.budget = Budget(settings.memory_budget_mib * MIB)
        self.admission = ConnectionLimit(settings.max_connections or self.budget.connections)

    def problems(self, broker: int) -> list[Problem]:
        return [*self.budget.problems(broker), *self.admission.problems(broker)]
