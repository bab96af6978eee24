"""One broker from start to stop: it opens its storage, joins its cluster, and greets whoever connects."""

import logging
from contextlib import suppress
from functools import partial

import trio
from msgspec.msgpack import Decoder
from msgspec.structs import replace

from ..config.settings import Settings
from ..gateway.admission import Limits
from ..gateway.caller import Caller
from ..gateway.client.connection import ByteStream
from ..gateway.farewell import say_farewell
from ..gateway.greeting import Greeter, Visitor
from ..partitions.confinement import Confinement
from ..partitions.disk import run_job
from ..partitions.journal.storage import Storage
from ..partitions.raft.settings import RaftSettings
from ..partitions.request_errors import confined
from ..protocol.errors import Unavailable
from ..protocol.framing import encode_frame
from ..protocol.handshake import ClientHello, Unwelcome
from ..protocol.ids import new_id
from ..protocol.validation import EntryValidator
from .founding import Foundation
from .node import Node, Seams
from .peers.proof import Challenge, PeerNetwork
from .peers.wire import Introduction, PeerHello

Hello = ClientHello | PeerHello | Introduction  # all but the first are only for brokers that have proved themselves
_HELLOS: Decoder[Hello | Challenge] = Decoder(Hello | Challenge)

logger = logging.getLogger(__name__)


def raft_settings(settings: Settings) -> RaftSettings:
    return RaftSettings(settings.election_timeout_ms / 1000, settings.heartbeat_interval_ms / 1000, settings.leases)


class Broker:
    """`node` is None until the cluster has been founded.

    `start_again` is set if `run` has returned because the data directory is an older copy. The caller then runs a new
    Broker, which sets the replicas aside and rejoins as a new member.
    """

    def __init__(
        self, settings: Settings, raft: RaftSettings, seams: Seams, validator: EntryValidator | None = None
    ) -> None:
        self.node: Node | None = None
        self.start_again = False
        self._stop_asked = False
        self._settings = settings
        self._raft = raft
        patience = partial(seams.clock.fail_after, raft.election_timeout_s)
        self._network = PeerNetwork(seams.network, seams.credentials, patience)
        self._seams = replace(seams, network=self._network)
        self._validator = validator
        self.limits = Limits(settings)
        self._greeter = Greeter(seams.credentials, seams.clock, self.limits.admission)
        self._until_stopped = trio.CancelScope()

    def stop(self) -> None:
        self._stop_asked = True
        self._until_stopped.cancel()

    async def admit(self, token: str | None) -> Caller:
        """For another listener on this event loop. Raises Unauthenticated or Unavailable."""
        if self.node is None:
            raise Unavailable("the broker is starting")
        await self.node.mesh.wait_until_vetted()
        return await self.node.gateway.admit(token)

    async def run(self) -> None:
        """Until `stop`. If the broker cannot go on, this raises a group that holds a QuorumlogError."""
        settings, seams = self._settings, self._seams
        storage = await Storage.open(seams.disk, seams.metastore, settings.data, settings.id, new_id(seams.random))
        for stray in storage.strays:
            logger.warning("%s belongs to no replica that this broker knows, and is left as it is", stray)
        confinement = Confinement(seams.clock, self._raft.election_timeout_s)
        foundation = Foundation(settings, storage, seams.network.connect, seams.clock)
        async with trio.open_nursery() as tasks:
            tasks.start_soon(seams.clock.run, partial(confinement.report, "a timer"))
            tasks.start_soon(storage.run, seams.clock)
            tasks.start_soon(self._listen, foundation, tasks)
            with self._until_stopped:
                founding = await foundation.found()
                node = Node(
                    settings, self._raft, self._validator, seams, storage, founding, tasks, self.limits, confinement
                )
                node.mesh.guard.on_rollback = self._until_stopped.cancel
                await node.start()
                self.node = node
                logger.info("broker %d of cluster %s listens on %s", settings.id, founding.cluster_id, settings.listen)
                await node.roster.wait_until_removed()
            if self.node:
                logger.info("stopping")
                await self.node.stop()
                if rollback := self.node.mesh.guard.rollback:
                    await storage.save_rollback(rollback)
                    self.start_again = not self._stop_asked
            tasks.cancel_scope.cancel()
        await run_job(seams.disk, storage.close)

    async def _listen(self, foundation: Foundation, tasks: trio.Nursery) -> None:
        while True:
            tasks.start_soon(self._attend, await self._seams.network.accept(), foundation)

    async def _attend(self, stream: ByteStream, foundation: Foundation) -> None:
        handed_over = False
        try:
            with confined(), suppress(OSError):
                handed_over = await self._greet(stream, foundation)
        finally:
            if not handed_over:
                stream.close()

    async def _greet(self, plain: ByteStream, foundation: Foundation) -> bool:
        """True if the stream now belongs to a link with a peer."""
        visitor = Visitor(plain)
        hello = await self._greeter.greet(visitor, partial(self._network.read_hello, visitor, _HELLOS))
        if hello is None:
            return False
        stream, frames, clock = visitor.stream, visitor.frames, self._seams.clock
        if isinstance(hello, Introduction):
            await say_farewell(stream, clock, foundation.answer(hello, self.node.directory if self.node else None))
        elif (node := self.node) is None:
            if isinstance(hello, PeerHello):
                foundation.note_call(hello)
            reason = foundation.problem() if foundation.awaited else "the broker is starting"
            await say_farewell(stream, clock, Unwelcome(reason, passing=True))
        elif isinstance(hello, ClientHello):
            await node.mesh.wait_until_vetted()
            if refusal := await node.gateway.serve(stream, frames, hello):
                # A gateway has no token, and yet dials to learn whether it is ready.
                await self._greeter.refuse(visitor, refusal, quietly=refusal.denied == "token" and not hello.token)
        elif objection := node.mesh.objection_to(hello):
            await say_farewell(stream, clock, objection)
        else:
            await stream.send(encode_frame(node.welcome))
            node.mesh.accept(hello, stream, frames)
            return True
        return False
