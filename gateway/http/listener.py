"""Starts and stops the HTTP listener. It has its own thread and event loop, so that no request delays a heartbeat."""

import logging
import resource
import socket
import threading
from dataclasses import dataclass, field
from typing import Self

import trio

from quorumlog.client.dependencies import REAL_DEPENDENCIES, ClientDependencies
from quorumlog.config.credentials import Credentials
from quorumlog.gateway.monitoring.monitor import Monitor
from quorumlog.net.accepting import next_connection
from quorumlog.runtime.budget import DEFAULT_BUDGET_BYTES

from .app import make_app
from .clients import Clients
from .connections import Connections
from .gate import Gate
from .memory import HttpMemory
from .operation import HttpService

MAX_CONNECTIONS = 10_000
_GRACE_S = 1.0  # for the requests that are under way at a stop
_RESTART_S = 1.0

logger = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class HttpListener:
    """A context manager that serves on a listening socket, which it then owns, as a client of `servers`."""

    listening: socket.socket
    servers: str
    monitor: Monitor
    timeout_s: float
    any_host: bool
    credentials: Credentials = field(default_factory=Credentials)
    dependencies: ClientDependencies = REAL_DEPENDENCIES
    known_open: bool = False
    budget_bytes: int = DEFAULT_BUDGET_BYTES

    def __post_init__(self) -> None:
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="http")

    def __enter__(self) -> Self:
        self.listening.setblocking(False)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Blocks for a moment at most. Streams and long polls end at once."""
        self._stopping.set()
        self._thread.join()

    def _supervise(self) -> None:
        with self.listening:
            while not self._stopping.is_set():
                try:
                    trio.run(self._run)
                except Exception:
                    logger.exception("the HTTP listener failed, and starts again")
                    self._stopping.wait(_RESTART_S)

    async def _run(self) -> None:
        async with trio.open_nursery() as dialling:
            clients = Clients(dialling, self.servers, self.timeout_s, self.dependencies, known_open=self.known_open)
            service = HttpService(memory := HttpMemory(self.budget_bytes))
            gate = Gate(make_app(service, self.monitor), clients, memory, any_host=self.any_host)
            connections = Connections(gate, self.credentials, memory)
            async with trio.open_nursery() as serving:
                async with trio.open_nursery() as accepting:
                    accepting.start_soon(memory.run)
                    accepting.start_soon(self._accept, connections, serving)
                    await trio.to_thread.run_sync(self._stopping.wait, abandon_on_cancel=True)
                    accepting.cancel_scope.cancel()
                self.listening.close()
                service.stop()
                await connections.close_when_idle()
                serving.cancel_scope.relative_deadline = _GRACE_S
            dialling.cancel_scope.cancel()

    async def _accept(self, connections: Connections, serving: trio.Nursery) -> None:
        # The other half of the process's files is the broker's. Further clients wait in the backlog.
        max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        room = trio.Semaphore(max_files // 2 if 0 < max_files < 2 * MAX_CONNECTIONS else MAX_CONNECTIONS)

        async def serve(stream: trio.SocketStream) -> None:
            await connections.serve(stream)
            room.release()

        while True:
            await room.acquire()
            connected = trio.socket.from_stdlib_socket(await next_connection(self.listening))
            serving.start_soon(serve, trio.SocketStream(connected))
