"""A gateway, in a broker or alone: its router, and the clients that are connected to it."""

import trio

from ..partitions.clock import Clock
from ..protocol.errors import Unavailable
from ..protocol.framing import FrameReader, encode_frame
from ..protocol.handshake import ClientHello, Unwelcome, Welcome
from .admission import Limits
from .backend import Backend
from .caller import Caller
from .client.connection import ByteStream, Connect
from .forwarder import Forwarder
from .native import NativeConnection, say_farewell
from .router import Router

_PULSES_PER_SILENCE = 4


class Gateway:
    """Keep `run` going in a task of `tasks`."""

    def __init__(
        self, backend: Backend, me: Welcome, connect: Connect, clock: Clock, tasks: trio.Nursery, limits: Limits
    ) -> None:
        self.limits = limits
        self._me = me
        self._clock = clock
        forwarder = Forwarder(backend, me, connect, clock, tasks, limits.budget.unsent_bytes)
        self._router = Router(backend, forwarder, me.broker)
        self._connections: dict[NativeConnection, None] = {}

    async def run(self) -> None:
        while True:
            await self._clock.sleep(self._me.silence_ms / 1000 / _PULSES_PER_SILENCE)
            self.limits.budget.watch(self._clock.now())
            for connection in self._connections:
                connection.pulse()

    async def admit(self, token: str | None) -> Caller:
        """Raises Unauthenticated, with the reason. A gateway that runs alone must ask, and may raise Unavailable."""
        return Caller(self._router)

    async def serve(self, stream: ByteStream, frames: FrameReader, hello: ClientHello) -> None:
        """Until the client leaves. The caller closes the stream."""
        if hello.cluster_id not in (None, self._me.cluster_id):
            reason = f"it belongs to cluster {self._me.cluster_id}, and this client has been talking to another"
            await say_farewell(stream, self._clock, Unwelcome(reason))
            return
        try:
            self.limits.admission.enter(forwarding=hello.forwarding)
        except Unavailable as error:
            await say_farewell(stream, self._clock, Unwelcome(str(error), passing=True))
            return
        caller = Caller(self._router, forwarded=hello.forwarding)
        connection = NativeConnection(stream, frames, caller, self._clock, self.limits.budget, hello.forwarding)
        self._connections[connection] = None
        try:
            await stream.send(encode_frame(self._me))
            await connection.run()
        finally:
            del self._connections[connection]
            self.limits.admission.leave()
