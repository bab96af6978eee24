"""Keeps a session open with one other broker."""

import logging
import socket
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Protocol

import trio
from msgspec.structs import replace

from quorumlog.net.handshake import Refused, Unwelcome, greet
from quorumlog.net.stream import Connect
from quorumlog.partitions.raft.settings import RaftSettings
from quorumlog.protocol.addresses import Address
from quorumlog.protocol.errors import ProtocolError
from quorumlog.runtime.budget import Budget
from quorumlog.runtime.clock import Clock
from quorumlog.runtime.error_boundary import ErrorBoundary
from quorumlog.runtime.wakeup import Wakeup

from .cluster_view import ClusterView, DialFailure
from .session import PeerConnection, PeerSession
from .wire import PEER_GREETINGS, Channel, Frame, PeerHello, RemovalNotice

logger = logging.getLogger(__name__)


class LinkObserver(Protocol):
    """Calls for one peer come in order: `returned`, its frames, `lost`, and `dead` if its port refuses connections."""

    def returned(self, peer: int, session: PeerSession) -> None: ...

    def received(self, peer: int, frame: Frame) -> None: ...

    def lost(self, peer: int, heard_at_s: float) -> None: ...

    def dead(self, peer: int) -> None: ...

    def removed(self, peer: int, notice: RemovalNotice) -> None:
        """The peer says that this broker has been removed."""


@dataclass(eq=False, repr=False)
class Link:
    """Connects to one peer, runs the session, and connects again when it ends.

    Only the broker with the lower id opens a session, so the two never race. The other sends a dial request, which cuts
    short the first one's backoff.
    """

    _hello: PeerHello
    _observer: LinkObserver
    _cluster_view: ClusterView
    _connect: Connect
    _clock: Clock
    _random: Random
    _settings: RaftSettings
    _budget: Budget
    _error_boundary: ErrorBoundary

    def __post_init__(self) -> None:
        self.peer = self._hello.receiver
        self.session: PeerSession | None = None
        self.tried = False  # the peer has been asked at least once, and has answered or failed to
        self._closed = False
        self._half: tuple[int, PeerConnection] | None = None  # a control connection that awaits its data connection
        self._next: PeerSession | None = None
        self._connecting = trio.CancelScope()
        self._dial_requested = Wakeup()
        self._logged_failures: dict[Address, str] = {}  # what has been logged since the last session

    async def run(self) -> None:
        try:
            while not self._closed:
                with trio.CancelScope() as self._connecting:
                    await self._connect_with_backoff()
                if not self._closed:
                    await self._serve()
        finally:
            self._drop_half()
            if self._next:
                self._next.close()

    def close(self) -> None:
        """`run` then returns, once the observer has been told of a session's end."""
        self._closed = True
        self._connecting.cancel()
        if self.session:
            self.session.end("it is no longer in the cluster")

    def on_dial_request(self) -> None:
        self._dial_requested.notify()

    def accept(self, hello: PeerHello, connection: PeerConnection) -> None:
        """Take over a connection that the peer has dialled. It would not dial if the present session still worked."""
        if hello.channel is Channel.CONTROL:
            self._drop_half()
            self._half = hello.session, connection
        elif self._half and self._half[0] == hello.session:
            if self._next:
                self._next.close()
            self._next, self._half = PeerSession(self._half[1], connection, self._settings, self._budget), None
            self._connecting.cancel()
            if self.session:
                self.session.end("it has connected again")
        else:
            connection.stream.close()

    async def _serve(self) -> None:
        assert self._next is not None
        session = self.session = self._next
        self._next, self._logged_failures, began_s = None, {}, self._clock.now()
        self._cluster_view.dial_failures.pop(self.peer, None)
        logger.info("broker %d is in touch", self.peer)
        # A frame may have been half handled, which the end of the session makes good as it would a lost one.
        with self._error_boundary.step(f"the session with broker {self.peer}", session.close):
            self._observer.returned(self.peer, session)
            await session.run(partial(self._observer.received, self.peer))
        self.session = None
        logger.warning("lost touch with broker %d: %s", self.peer, session.ended_because)
        self._observer.lost(self.peer, session.control.heard_at_s)
        await self._clock.sleep_until(began_s + self._settings.heartbeat_interval_s)  # in case each one ends at once

    async def _connect_with_backoff(self) -> None:
        settings = self._settings
        pause_s, known_dead = settings.heartbeat_interval_s / 50, False
        while self._next is None:
            addresses = self._cluster_view.addresses_of(self.peer)
            refusals = [await self._is_refused_at(address) for address in addresses if self._next is None]
            self.tried = True
            if all(refusals) and not known_dead:
                known_dead = True
                self._observer.dead(self.peer)
            if self._next is None:
                with self._clock.move_on_after(pause_s):
                    await self._dial_requested.wait()
                # A refusal costs little, and a broker that starts on an empty disk listens for us only briefly.
                longest_s = settings.heartbeat_interval_s if all(refusals) else settings.election_timeout_s / 2
                pause_s = min(2 * pause_s, longest_s)

    async def _is_refused_at(self, address: Address) -> bool:
        """Try for a session there. True if nothing listens."""
        try:
            if self._hello.sender < self.peer:
                self._next = await self._dial(address)
            else:
                (await self._open(address, self._hello)).stream.close()
        except (OSError, Refused, ProtocolError) as error:
            self._note_failure(address, error)
            return isinstance(error, ConnectionRefusedError)
        return False

    def _note_failure(self, address: Address, error: OSError | Refused | ProtocolError) -> None:
        reason = (isinstance(error, OSError) and error.strerror) or str(error)
        absent = isinstance(error, OSError) and not isinstance(error, socket.gaierror)
        self._cluster_view.dial_failures[self.peer] = DialFailure(reason, absent)
        if self._logged_failures.get(address) != reason:
            self._logged_failures[address] = reason
            passing = isinstance(error, OSError) or (isinstance(error, Refused) and error.passing)
            level = logging.WARNING if passing else logging.ERROR
            logger.log(level, "cannot link up with broker %d at %s: %s", self.peer, address, reason)

    async def _dial(self, address: Address) -> PeerSession:
        hello = replace(self._hello, session=self._random.getrandbits(63))
        control = await self._open(address, replace(hello, channel=Channel.CONTROL))
        try:
            data = await self._open(address, replace(hello, channel=Channel.DATA))
        except BaseException:
            control.stream.close()
            raise
        return PeerSession(control, data, self._settings, self._budget)

    async def _open(self, address: Address, hello: PeerHello) -> PeerConnection:
        timeout_scope = partial(self._clock.fail_after, self._settings.election_timeout_s)
        stream, frames, greeting = await greet(self._connect, address, hello, PEER_GREETINGS, timeout_scope)
        if isinstance(greeting, RemovalNotice):
            stream.close()
            self._observer.removed(self.peer, greeting)
            raise Refused(Unwelcome("this broker has been removed", passing=True))
        if outdated := self._cluster_view.refuse_outdated(self.peer, greeting.features):
            stream.close()
            raise Refused(outdated)
        return PeerConnection(stream, frames, self._clock, greeting.features)

    def _drop_half(self) -> None:
        if self._half:
            self._half[1].stream.close()
            self._half = None
