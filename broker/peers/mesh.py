"""The links to all other brokers. It carries every partition's messages, and one heartbeat for them all."""

from collections.abc import Callable, Iterable
from functools import partial
from random import Random
from typing import Any

import trio

from quorumlog.broker.catalog.model import BrokerEntry, Placement
from quorumlog.config.settings import Settings
from quorumlog.net.framing import FrameReader
from quorumlog.net.handshake import Unwelcome
from quorumlog.net.stream import ByteStream, Connect
from quorumlog.partitions.raft.entries import Member
from quorumlog.partitions.raft.messages import BULK, AppendAccepted, Message
from quorumlog.partitions.raft.settings import RaftSettings
from quorumlog.partitions.replica.dates import Dates
from quorumlog.partitions.replica.replica import Replica
from quorumlog.partitions.replica.supervisor import Supervisor
from quorumlog.partitions.storage.metastore import Peer
from quorumlog.partitions.storage.storage import Storage
from quorumlog.protocol.addresses import Address
from quorumlog.protocol.features import FEATURES, Feature
from quorumlog.protocol.ids import PartitionId
from quorumlog.runtime.budget import Budget
from quorumlog.runtime.clock import Clock
from quorumlog.runtime.error_boundary import ErrorBoundary
from quorumlog.runtime.wakeup import Wakeup

from .cluster_view import ClusterView
from .link import Link
from .listening import listen_for_calls
from .rollback import RollbackGuard
from .session import PeerConnection, PeerSession
from .wire import (
    Addressed,
    Advanced,
    Beat,
    Channel,
    Dismissal,
    Frame,
    LeaderClaim,
    Lost,
    PeerHello,
    Presence,
    Recollection,
)


class Mesh:
    """`replicas` are those that messages are delivered to. `handlers` take the frames that are for the broker.

    Any broker of the cluster that has not been removed may link up, whether or not the catalog here has heard of it:
    it may be the only way to a newer catalog. A link makes nobody a voter.
    """

    def __init__(
        self,
        settings: Settings,
        raft: RaftSettings,
        storage: Storage,
        cluster_view: ClusterView,
        connect: Connect,
        clock: Clock,
        random: Random,
        budget: Budget,
        error_boundary: ErrorBoundary,
    ) -> None:
        self.replicas: dict[PartitionId, Supervisor[Any, Any]] = {}
        self.handlers: dict[type[Frame], Callable[[int, Any], None]] = {}
        self.guard = RollbackGuard(storage, self.replicas)
        self.handlers |= {Advanced: self.guard.on_advanced, Recollection: self.guard.on_recollection}
        self.on_presence: Callable[[], None] = lambda: None
        self.on_dismissed: Callable[[], None] = lambda: None
        self.placement: Callable[[PartitionId], Placement | None] = lambda _: None
        # For a call from another cluster that has a broker with this id here.
        self.on_foreign_call: Callable[[PeerHello], None] = lambda _: None
        self.dates = Dates(clock, settings.id, raft.election_timeout_s)
        self.error_boundary = error_boundary
        identity = storage.identity
        assert identity.founding is not None
        self._me = settings.id
        self._cluster_id = identity.founding.cluster_id
        self._settings = settings
        self._storage = storage
        self._lease_timeout_ms = settings.election_timeout_ms if settings.leases else None
        self.validator = ""  # its name, for the peers
        self._cluster_view = cluster_view
        self._clock = clock
        self._interval_s = raft.heartbeat_interval_s
        self._timeout_s = raft.election_timeout_s
        hello = partial(
            PeerHello, self._cluster_id, self._me, identity.disk_id, str(settings.address), features=FEATURES
        )
        self._new_link: Callable[[int], Link] = lambda peer: Link(
            hello(peer, self._lease_timeout_ms), self, cluster_view, connect, clock, random, raft, budget
        )
        self._links: dict[int, Link] = {}
        self._unstarted: list[Link] = []
        self._wakeup = Wakeup()
        self._vetted = trio.Event()
        self.follow_cluster_view()

    async def run(self) -> None:
        async with trio.open_nursery() as tasks:
            tasks.start_soon(self._beat)
            tasks.start_soon(self._vet)
            tasks.start_soon(self._admit_replicas)
            tasks.start_soon(self.guard.run, self._clock, self._timeout_s)
            while True:
                while self._unstarted:
                    tasks.start_soon(self._keep, self._unstarted.pop(0))
                await self._wakeup.wait()

    def follow_cluster_view(self) -> None:
        """Keep a link to each broker that the directory knows, and to no other."""
        known = self._cluster_view.known
        for peer in known:
            if peer != self._me and peer not in self._links:
                self._links[peer] = self._new_link(peer)
                self._unstarted.append(self._links[peer])
                self._wakeup.notify()
        for peer, link in self._links.items():
            if peer not in known:
                link.close()
            elif link.session and (outdated := self._cluster_view.refuse_outdated(peer, link.session.control.features)):
                link.session.end(outdated.reason)  # it linked up just as a feature was being turned on

    async def wait_until_vetted(self) -> None:
        """Until each peer has had a chance to say that this broker was removed while it was down.

        Two that were written off together could otherwise elect each other, and take appends that are then lost.
        """
        await self._vetted.wait()

    def describe_self(self, me: BrokerEntry) -> None:
        self._cluster_view.present[self._me] = me
        for session in self._sessions():
            session.send(Presence(me, self.validator))

    def objection_to(self, hello: PeerHello) -> Unwelcome | Dismissal | None:
        """Why the broker that sent this may not link up."""
        if hello.cluster_id != self._cluster_id and hello.receiver == self._me:
            self.on_foreign_call(hello)
        if reason := self._mismatch(hello):
            return Unwelcome(reason)
        if hello.disk_id in self._cluster_view.fenced:
            return Dismissal()
        if not self._cluster_view.known:
            return Unwelcome("it has been removed from the cluster", passing=True)
        namesake = self._cluster_view.refuse_namesake(hello.sender, hello.disk_id)
        return namesake or self._cluster_view.refuse_outdated(hello.sender, hello.features)

    def _mismatch(self, hello: PeerHello) -> str | None:
        if hello.cluster_id != self._cluster_id:
            return f"it belongs to another cluster, {self._cluster_id}: check the addresses in --peers"
        if hello.receiver != self._me:
            return f"it is broker {self._me}: check the addresses in --peers"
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
        self._cluster_view.note_address(hello.sender, Address.parse(hello.address))
        self._cluster_view.known.setdefault(hello.sender, Peer(hello.sender, hello.disk_id, hello.address, 0))
        self.follow_cluster_view()
        link = self._links[hello.sender]
        if hello.channel is Channel.KNOCK:
            link.knocked()
            stream.close()
        else:
            link.accept(hello, PeerConnection(stream, frames, self._clock, hello.features))

    def common_features(self, brokers: Iterable[int]) -> set[str]:
        """Those that all of them are known to have. Of one that is out of touch, only those that are on are known."""
        features = set(FEATURES)
        for broker in set(brokers) - {self._me}:
            session = (link := self._links.get(broker)) and link.session
            features &= session.control.features if session else self._cluster_view.features
        return features

    def running(self) -> list[Replica[Any]]:
        return [supervisor.running for supervisor in self.replicas.values() if supervisor.running]

    def tell(self, peer: int, frame: Frame) -> None:
        if (link := self._links.get(peer)) and (session := link.session):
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
        self._cluster_view.note_claim(self._me, partition, term)
        for session in self._sessions():
            session.send(LeaderClaim(partition, term))

    def unreachable(self) -> Iterable[int]:
        return [peer for peer, link in self._links.items() if link.session is None]

    def supports(self, broker: int, feature: Feature) -> bool:
        return bool((link := self._links.get(broker)) and link.session and feature in link.session.control.features)

    # For links.

    def returned(self, peer: int, session: PeerSession) -> None:
        self._cluster_view.claims[peer] = {}
        session.send(Beat(self.dates.note_own()))
        self.guard.peer_returned(peer, session)
        session.send(Presence(self._cluster_view.present[self._me], self.validator))
        for partition, term in self._cluster_view.claims[self._me].items():
            session.send(LeaderClaim(partition, term))
        for running in self.running():
            running.peer_returned(peer)

    def received(self, peer: int, frame: Frame) -> None:
        if peer not in self._cluster_view.known:
            return  # it has just been fenced, and this was on its way
        if peer in self.guard.ignored and not isinstance(frame, Recollection):  # both may have gone back
            return
        if isinstance(frame, Addressed):
            if type(frame.message) is AppendAccepted:
                self.guard.note_accepted(peer, frame)
            # A replica that is not running has ended its vouches, and so is owed nothing.
            running = (supervisor := self.replicas.get(frame.partition)) and supervisor.running
            if running and running.me.incarnation == frame.receiver_incarnation:
                running.receive(Member(peer, frame.sender_incarnation), frame.message)
            elif self._storage.has_lost(frame.partition, frame.receiver_incarnation):
                placement = self.placement(frame.partition)
                version = placement.version_owed_by(Member(peer, frame.sender_incarnation)) if placement else 0
                if running:
                    version = max(version, running.status().committed_configuration.version)
                self.tell(peer, Lost(frame.partition, frame.receiver_incarnation, version))
        elif isinstance(frame, Lost):
            if running := (supervisor := self.replicas.get(frame.partition)) and supervisor.running:
                running.member_lost(Member(peer, frame.incarnation), frame.version)
        elif isinstance(frame, Presence):
            self._cluster_view.note_presence(frame.broker)
            self.follow_cluster_view()
            self.handlers[Presence](peer, frame)
            self.on_presence()
        elif isinstance(frame, LeaderClaim):
            self._cluster_view.note_claim(peer, frame.partition, frame.term)
        elif not isinstance(frame, Beat):
            with self.error_boundary.step(f"handling a {type(frame).__name__} from broker {peer}"):
                self.handlers[type(frame)](peer, frame)
        elif frame.date_ms is not None:
            self.dates.note(peer, frame.date_ms)

    def lost(self, peer: int, heard_at_s: float) -> None:
        del self._cluster_view.claims[peer]
        self.dates.lose(peer)
        self.guard.peer_lost(peer)
        self._cluster_view.present.pop(peer, None)
        for running in self.running():
            running.peer_lost(peer, heard_at_s)

    def dead(self, peer: int) -> None:
        for running in self.running():
            running.peer_dead(peer)

    def dismissed(self) -> None:
        self.on_dismissed()

    async def _keep(self, link: Link) -> None:
        await self.error_boundary.keep_running(f"the link to broker {link.peer}", link.run)
        del self._links[link.peer]
        self.follow_cluster_view()  # its id may have been taken again

    async def _beat(self) -> None:
        while True:
            await self._clock.sleep(self._interval_s)
            with self.error_boundary.step("sending heartbeats"):
                beat = Beat(self.dates.note_own())
                for session in self._sessions():
                    session.tick(beat)

    async def _vet(self) -> None:
        while not all(link.tried or link.session for link in self._links.values()):
            await self._clock.sleep(self._interval_s / 10)
        if self._storage.identity.disk_id not in self._cluster_view.fenced:
            self._vetted.set()

    async def _admit_replicas(self) -> None:
        """Any one peer may be the only one to know that this broker has gone back. But a dead one never answers."""

        async def give_up() -> None:
            await self._vetted.wait()
            await self._clock.sleep(self._timeout_s)
            tasks.cancel_scope.cancel()

        await listen_for_calls(self._links, self._settings, self._clock)
        async with trio.open_nursery() as tasks:
            tasks.start_soon(give_up)
            await self.guard.hear(self._links)
            tasks.cancel_scope.cancel()
        self.guard.admit_replicas()

    def _sessions(self) -> list[PeerSession]:
        return [link.session for link in self._links.values() if link.session]
