"""A gateway that runs alone: the native listener that a broker has, in front of a cluster."""

import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

import anyio
import trio
from msgspec.msgpack import Decoder

from ..partitions.clock import Clock
from ..protocol.addresses import Address
from ..protocol.errors import ProtocolError
from ..protocol.framing import FrameReader
from ..protocol.handshake import ClientHello, Unwelcome, Welcome
from .admission import Limits
from .client.connection import ByteStream, Connect
from .client.pool import Pool
from .client.scheduler import Scheduler
from .gateway import Gateway
from .greeting import read_hello
from .native import say_farewell
from .upstream import Upstream

_HELLOS = Decoder(ClientHello)
_POLL_S = 0.02
_PATIENCE_S = 2.0  # before the wait for a first broker is logged

logger = logging.getLogger(__name__)


class StandaloneGateway:
    """It belongs to the first cluster that it reaches, and outlives any outage of it."""

    def __init__(
        self,
        servers: list[Address],
        accept: Callable[[], Awaitable[ByteStream]],
        connect: Connect,
        clock: Clock,
        limits: Limits,
    ) -> None:
        self._servers = servers
        self._accept = accept
        self._connect = connect
        self._clock = clock
        self._limits = limits
        self._upstream: Upstream | None = None
        self._gateway: Gateway | None = None
        self._until_stopped = trio.CancelScope()

    def stop(self) -> None:
        self._until_stopped.cancel()

    def objection(self) -> str | None:
        """Why it is not ready for clients."""
        if self._upstream and self._upstream.welcome() is None:
            return self._upstream.problem()
        return None if self._gateway else "the gateway is starting"

    async def run(self) -> None:
        with self._until_stopped:
            async with anyio.create_task_group() as dials, trio.open_nursery() as tasks:
                upstream = self._upstream = Upstream(
                    Pool(Scheduler(dials, math.inf), self._connect, self._servers), self._limits.budget.unsent_bytes
                )
                tasks.start_soon(self._clock.run)
                tasks.start_soon(self._listen, upstream, tasks)
                me = await self._meet_cluster(upstream)
                self._gateway = Gateway(upstream, me, self._connect, self._clock, tasks, self._limits)
                logger.info("the gateway serves cluster %s", me.cluster_id)
                await self._gateway.run()

    async def _meet_cluster(self, upstream: Upstream) -> Welcome:
        warning = self._clock.call_at(self._clock.now() + _PATIENCE_S, lambda: logger.warning("%s", upstream.problem()))
        while (me := upstream.welcome()) is None:
            await self._clock.sleep(_POLL_S)
        warning.cancel()
        return me

    async def _listen(self, upstream: Upstream, tasks: trio.Nursery) -> None:
        while True:
            tasks.start_soon(self._attend, await self._accept(), upstream)

    async def _attend(self, stream: ByteStream, upstream: Upstream) -> None:
        frames = FrameReader()
        with closing(stream), suppress(OSError):
            try:
                hello = await read_hello(stream, frames, _HELLOS, self._clock, self._limits.admission)
            except ProtocolError as error:
                logger.warning("refused a connection: %s", error)
                await say_farewell(stream, self._clock, Unwelcome(str(error)))
                return
            if self._gateway:
                await self._gateway.serve(stream, frames, hello)
            else:
                await say_farewell(stream, self._clock, Unwelcome(upstream.problem(), passing=True))
