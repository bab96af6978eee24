"""The links to all other brokers. It carries every partition's messages, and one heartbeat for them all."""

from collections.abc import Callable, Iterable
from functools import partial
from random import Random
from typing import Any

import trio

from ...config.settings import Settings
from ...gateway.client.connection import ByteStream, Connect
from ...partitions.budget import Budget
from ...partitions.clock import Clock
from ...partitions.journal.metastore import Founding
from ...partitions.partition import Partition
from ...partitions.raft.entries import Member
from ...partitions.raft.messages import BULK, Message
from ...partitions.raft.settings import RaftSettings
from ...partitions.supervisor import Supervisor
from ...protocol.addresses import Address
from ...protocol.framing import FrameReader
from ...protocol.ids import PartitionId
from ..directory import Directory
from .link import Link
from .session import Connection, Session
from .wire import Addressed, Beat, Channel, Claim, Frame, PeerHello


class Mesh:
    """`replicas` are those that messages are delivered to. `handlers` take the frames that are for the broker."""

    def __init__(
        self,
        settings: Settings,
        raft: RaftSettings,
        founding: Founding,
        directory: Directory,
        connect: Connect,
        clock: Clock,
        random: Random,
        budget: Budget,
    ) -> None:
        self.replicas: dict[PartitionId, Supervisor[Any, Any]] = {}
        self.handlers: dict[type[Frame], Callable[[int, Any], None]] = {}
        self._me = settings.id
        self._cluster_id = founding.cluster_id
        self._disk_ids = {founder.broker: founder.disk_id for founder in founding.founders}
        self._lease_timeout_ms = settings.election_timeout_ms if settings.leases else None
        self._directory = directory
        self._clock = clock
        self._interval_s = raft.heartbeat_interval_s
        hello = partial(PeerHello, self._cluster_id, self._me, self._disk_ids[self._me], str(settings.address))
        self._links = {
            peer: Link(hello(peer, self._lease_timeout_ms), self, directory, connect, clock, random, raft, budget)
            for peer in self._disk_ids
            if peer != self._me
        }

    async def run(self) -> None:
        async with trio.open_nursery() as tasks:
            for link in self._links.values():
                tasks.start_soon(link.run)
            while self._links:
                await self._clock.sleep(self._interval_s)
                for session in self._sessions():
                    session.tick()

    def objection_to(self, hello: PeerHello) -> str | None:
        """Why the broker that sent this may not link up."""
        if hello.cluster_id != self._cluster_id:
            return f"it belongs to another cluster, {self._cluster_id}: check the addresses in --peers"
        if hello.receiver != self._me:
            return f"it is broker {self._me}: check the addresses in --peers"
        if hello.sender not in self._links or hello.disk_id != self._disk_ids[hello.sender]:
            return f"it knows of no broker {hello.sender} with that data directory"
        if hello.channel is not Channel.KNOCK and hello.sender > self._me:
            return "the broker with the lower id dials"
        if hello.lease_timeout_ms != self._lease_timeout_ms:
            return "leases need the same `leases` and `election_timeout_ms` on every broker"
        try:
            Address.parse(hello.address)
        except ValueError as error:
            return str(error)
        return None

    def accept(self, hello: PeerHello, stream: ByteStream, frames: FrameReader) -> None:
        """Take over a connection that has been welcomed."""
        self._directory.note_address(hello.sender, Address.parse(hello.address))
        link = self._links[hello.sender]
        if hello.channel is Channel.KNOCK:
            link.knocked()
            stream.close()
        else:
            link.accept(hello, Connection(stream, frames, self._clock))

    def tell(self, peer: int, frame: Frame) -> None:
        if session := self._links[peer].session:
            session.send(frame)

    def tell_bulk(self, peer: int, frame: Frame) -> None:
        if (link := self._links.get(peer)) and (session := link.session):
            session.send_bulk(frame)

    # For partitions.

    def send(self, partition: PartitionId, sender: Member, to: Member, message: Message) -> None:
        if (link := self._links.get(to.broker)) and (session := link.session):
            frame = Addressed(partition, sender.incarnation, to.incarnation, message)
            if type(message) in BULK:
                session.send_bulk(frame)
            else:
                session.send(frame)

    def announce(self, partition: PartitionId, term: int | None) -> None:
        self._directory.note_claim(self._me, partition, term)
        for session in self._sessions():
            session.send(Claim(partition, term))

    def unreachable(self) -> Iterable[int]:
        return [peer for peer, link in self._links.items() if link.session is None]

    # For links.

    def returned(self, peer: int, session: Session) -> None:
        self._directory.claims[peer] = {}
        for partition, term in self._directory.claims[self._me].items():
            session.send(Claim(partition, term))
        for running in self.running():
            running.post(partial(running.raft.peer_returned, peer))

    def received(self, peer: int, frame: Frame) -> None:
        if isinstance(frame, Addressed):
            # A replica that is not running has ended its vouches, and so is owed nothing.
            running = (supervisor := self.replicas.get(frame.partition)) and supervisor.running
            if running and running.me.incarnation == frame.receiver_incarnation:
                running.receive(Member(peer, frame.sender_incarnation), frame.message)
        elif isinstance(frame, Claim):
            self._directory.note_claim(peer, frame.partition, frame.term)
        elif not isinstance(frame, Beat):
            self.handlers[type(frame)](peer, frame)

    def lost(self, peer: int, heard_at_s: float) -> None:
        del self._directory.claims[peer]
        for running in self.running():
            running.post(partial(running.raft.peer_lost, peer, heard_at_s))

    def dead(self, peer: int) -> None:
        for running in self.running():
            running.post(partial(running.raft.peer_dead, peer))

    def _sessions(self) -> list[Session]:
        return [link.session for link in self._links.values() if link.session]

    def running(self) -> list[Partition[Any]]:
        return [supervisor.running for supervisor in self.replicas.values() if supervisor.running]
