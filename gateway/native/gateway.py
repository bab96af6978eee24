"""A gateway, in a broker or alone: its router, and the clients that are connected to it."""

import trio
from msgspec.structs import replace

from quorumlog.config.credentials import Credentials
from quorumlog.gateway.routing.admission import Limits
from quorumlog.gateway.routing.caller import Caller, TokenCaller
from quorumlog.gateway.routing.forwarder import Forwarder
from quorumlog.gateway.routing.router import Backend, Router
from quorumlog.net.framing import FrameReader, encode_frame
from quorumlog.net.handshake import ClientHello, Unwelcome, Welcome
from quorumlog.net.stream import ByteStream, Connect
from quorumlog.protocol.errors import Unauthenticated, Unavailable
from quorumlog.runtime.clock import Clock

from .connection import NativeConnection

_PULSES_PER_SILENCE = 4
_EXPOSED = "the cluster has no --token-file, and the gateway listens beyond loopback: add one, or pass it --insecure"


class Gateway:
    """Admits and serves native clients. Keep `run` going in a task of `tasks`: it sends their keepalives."""

    def __init__(
        self,
        backend: Backend,
        me: Welcome,
        connect: Connect,
        clock: Clock,
        tasks: trio.Nursery,
        limits: Limits,
        credentials: Credentials,
    ) -> None:
        self.limits = limits
        self._credentials = credentials
        self._me = me
        self._clock = clock
        forwarder = Forwarder(backend.addresses_of, me, connect, clock, tasks, limits.budget.unsent_bytes)
        self._router = Router(backend, forwarder, me.broker)
        self._connections: dict[NativeConnection, tuple[Caller, set[str], trio.CancelScope]] = {}

    async def run(self) -> None:
        while True:
            await self._clock.sleep(self._me.silence_ms / 1000 / _PULSES_PER_SILENCE)
            self.limits.budget.watch(self._clock.now())
            for connection, (caller, awaited, scope) in self._connections.items():
                connection.pulse()
                # A client learns that a feature has been turned on by connecting again.
                if caller.outdated or not awaited.isdisjoint(caller.features):
                    scope.cancel()

    def own_caller(self) -> Caller:
        """A caller with every right, for the broker's own requests to other brokers' partitions."""
        return Caller(self._router)

    async def admit(self, token: str | None) -> Caller:
        """For every listener. Raises Unauthenticated, with the reason. Close a caller's connection once `outdated`."""
        if keyring := self._credentials.keyring:
            return TokenCaller(self._router, self._credentials, keyring.identify(token))
        return Caller(self._router)

    async def serve(self, stream: ByteStream, frames: FrameReader, hello: ClientHello) -> Unwelcome | None:
        """Serve the client until it leaves, or return its refusal.

        A `forwarding` client must have proved to be a broker.
        """
        if hello.cluster_id not in (None, self._me.cluster_id):
            return Unwelcome(
                f"it belongs to cluster {self._me.cluster_id}, and this client has been talking to another"
            )
        if hello.exposed and not self._credentials.keyring:
            return Unwelcome(_EXPOSED)
        try:
            caller = Caller(self._router, forwarded=True) if hello.forwarding else await self.admit(hello.token)
            self.limits.admission.enter(forwarding=hello.forwarding)
        except Unauthenticated as error:
            return Unwelcome(str(error), denied="token")
        except Unavailable as error:
            return Unwelcome(str(error), passing=True)
        connection = NativeConnection(stream, frames, caller, self._clock, self.limits.budget, hello.forwarding)
        try:
            with trio.CancelScope() as scope:
                self._connections[connection] = caller, set(hello.features) - caller.features, scope
                welcome = replace(self._me, monitors=caller.monitors, features=tuple(sorted(caller.features)))
                await stream.send(encode_frame(welcome))
                await connection.run()
        finally:
            del self._connections[connection]
            self.limits.admission.leave()
        return None
