"""The half of a consumer that runs on the event loop: it joins its group, sends heartbeats, rejoins and leaves."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import anyio
from msgspec.msgpack import encode

from quorumlog.client.routing.exchange import Exchange, RejoinRequired, ask
from quorumlog.client.routing.routes import ClientRouter, Route
from quorumlog.client.routing.scheduler import CLOSED, GRACE_S, Backoff, Callback, OnDone, Waiters
from quorumlog.client.writing.deliveries import Deliveries
from quorumlog.protocol import replies
from quorumlog.protocol.errors import PartitionLost, QuorumlogError, Unavailable
from quorumlog.protocol.groups import Offer
from quorumlog.protocol.replies import Assigned, Code, Failure, Joined, Reply
from quorumlog.protocol.requests import GroupHeartbeat, JoinGroup, LeaveGroup, SyncGroup
from quorumlog.runtime.interrupts import task_group

from .assignment import KIND, PROTOCOL, assign_partitions
from .config import LONGEST_SESSION_S, ConsumerConfig
from .fetcher import ConsumerFetcher
from .owned_partitions import OwnedPartitions, unconfirmed
from .stalls import StallDetector

R = TypeVar("R")

logger = logging.getLogger("quorumlog.client")

CONSUMER_CLOSED = "the consumer is closed"

_HEARTBEATS_PER_SESSION = 3
_REPEAT_STALL_SESSIONS = 10  # a second stall within this many sessions of a drop lengthens the session


class GroupMember:
    """One membership of a group. It never waits for the application's code. Its member ids begin with `name`."""

    def __init__(
        self,
        router: ClientRouter,
        route: Route,
        config: ConsumerConfig,
        deliveries: Deliveries,
        name: str,
        on_left: Callable[["GroupMember"], object],
    ) -> None:
        self.config = config
        self.fetcher = ConsumerFetcher(router, route, config)
        self.owned = OwnedPartitions(
            router, route, config, self.fetcher, deliveries, lambda: self._heartbeat_scope.cancel()
        )
        self.stalls = StallDetector(router.scheduler, config.session_s, self._on_stall)
        self.left = False
        self.last_commit_error: Exception | None = None
        self._router = router
        self._scheduler = router.scheduler
        self._name = name
        self._on_left = on_left
        self._id, self._generation = self._new_id(), 0
        self._session_ms = round(config.session_s * 1000)
        self._pause_timer = 0  # runs while the coordinator is unreachable
        self._stalled = False  # the event loop has stalled, and no heartbeat has been answered since
        self._dropped_for_stall_at = -math.inf
        self._restart_watch = 0
        self._heartbeat_scope = anyio.CancelScope()
        self._timeout_scope = anyio.CancelScope()
        self._closing = anyio.Event()
        self._waiters = Waiters()
        self._scheduler.tasks.start_soon(self._run)

    def close(self, max_wait_s: float = math.inf) -> None:
        """Commit what is due, and leave. A later call may only shorten the timeout."""
        if not self.left:
            self.fetcher.halted = True
            self.fetcher.stop()
            self._timeout_scope.deadline = min(self._timeout_scope.deadline, self._scheduler.now() + max_wait_s)
            self._closing.set()

    def closed(self, max_wait_s: float, done: OnDone[None]) -> Callback:
        self.close(max_wait_s)
        return self._waiters.add(lambda: self.left, partial(done, None))

    def restart(self) -> None:
        """Start its task again after `asyncio.run` has cancelled it, since it may still have to commit and leave."""
        self._scheduler.cancel(self._restart_watch)
        self._timeout_scope = anyio.CancelScope(deadline=self._timeout_scope.deadline)
        self._scheduler.tasks.start_soon(self._run)

    async def _run(self) -> None:
        try:
            with self._timeout_scope:
                async with task_group() as tasks:
                    tasks.start_soon(self._stay_in_group)  # while closing too: the last commit may need a rejoin
                    await self._closing.wait()
                    await self._commit_last()
                    tasks.cancel_scope.cancel()
                with suppress(QuorumlogError, RuntimeError):  # its session will end anyway
                    deadline = self._scheduler.now() + min(GRACE_S, self._scheduler.timeout_s)
                    await ask(self._router, LeaveGroup(self.config.group, self._id), replies.Done, deadline)
        except BaseException:
            if self._scheduler.restartable and not self._scheduler.closed:
                self._restart_watch = self._scheduler.watch(math.inf, lambda _: self._end())
            else:
                self._end()
            raise
        self._end()

    def _end(self) -> None:
        self.owned.fail(Unavailable(CLOSED) if self._scheduler.closed else RuntimeError(CONSUMER_CLOSED))
        self._scheduler.cancel(self._pause_timer)
        self.stalls.stop()
        self.left = True
        self._on_left(self)
        self._waiters.wake()

    async def _commit_last(self) -> None:
        self.last_commit_error = unconfirmed("closing was cut short")
        try:
            with suppress(PartitionLost):
                await self._scheduler.wait_for(partial(self.owned.commit, self.owned.uncommitted()))
            self.last_commit_error = None
        except (QuorumlogError, RuntimeError) as error:  # the second if the client has closed
            self.last_commit_error = error

    async def _stay_in_group(self) -> None:
        try:
            while True:
                try:
                    await self._join()
                    await self._send_heartbeats()
                except RejoinRequired as error:
                    if error.code is Code.UNKNOWN_MEMBER:
                        self._note_dropped()
                        self.owned.lose_all()
                        self._id, self._generation = self._new_id(), 0
                    self._on_contact()
        except (QuorumlogError, RuntimeError) as error:
            self.owned.fail(error)

    async def _join(self) -> None:
        group, offers = self.config.group, [Offer(PROTOCOL, encode(self.owned.offer()))]
        # Joining never waits for a handler, so a rebalance needs no more time than a session.
        join = JoinGroup(
            group, self._id, self._generation, KIND, offers, self._session_ms, self._session_ms, self._name
        )
        joined = await self._long_poll(join, Joined)
        self._generation = joined.generation
        sync = SyncGroup(group, self._id, self._generation, assign_partitions(joined.members))
        self.owned.assign(self._id, self._generation, await self._long_poll(sync, Assigned))

    async def _send_heartbeats(self) -> None:
        """Returns when the member must rejoin, to report a released partition or to get new ones."""
        backoff = Backoff()
        while not self.owned.needs_rejoin:
            wait_ms = 0 if self._stalled else self._session_ms // _HEARTBEATS_PER_SESSION
            self._heartbeat_scope = anyio.CancelScope()
            with self._heartbeat_scope:
                await self._long_poll(
                    GroupHeartbeat(self.config.group, self._id, self._generation, wait_ms), replies.Done
                )
                if not wait_ms and self.owned.committing:  # another stall could outlast the commit's deadline
                    await backoff.sleep()
                elif not wait_ms:
                    backoff.reset()
                    self._stalled, self.stalls.longest_s = False, 0
                    self._on_contact()

    def _on_stall(self) -> None:
        """Hand out nothing until a heartbeat has renewed the session, or the next handler would block it again."""
        if not self._stalled:
            self._stalled = True
            self.fetcher.pause(True)
            self._heartbeat_scope.cancel()

    def _note_dropped(self) -> None:
        """Log why the group dropped this member, and lengthen its session after a second stall.

        Otherwise a handler that always blocks for longer than a session would get the same record for ever.
        """
        session_s, stall_s = self._session_ms / 1000, self.stalls.longest_s
        cause = f"it was out of touch for over {session_s:g} s"
        if stall_s >= session_s / 2:
            cause = f"its event loop was blocked or its process paused for {stall_s:.1f} s"
            now = self._scheduler.now()
            if now - stall_s - self._dropped_for_stall_at < _REPEAT_STALL_SESSIONS * session_s:
                self._session_ms = round(min(3 * stall_s, LONGEST_SESSION_S) * 1000)
                cause += f", so its session is now {self._session_ms / 1000:.1f} s"
            self._dropped_for_stall_at = now
        logger.warning(
            "group %s dropped this consumer of %s: %s; it joins again, and uncommitted records are handled again",
            self.config.group,
            self.config.topic,
            cause,
        )

    async def _long_poll(self, request: JoinGroup | SyncGroup | GroupHeartbeat, expected: type[R]) -> R:
        """Send a request that the coordinator holds until it has an answer, so it has no deadline.

        After a failure, `_probe` sends one that has a deadline, so that a long outage still ends in an error.
        """

        def start(done: OnDone[Reply]) -> Callback:
            return Exchange(self._router, request, math.inf, done, once=True).cancel

        backoff = Backoff()
        while isinstance(reply := await self._scheduler.wait_for(start), Failure):
            # Pause after half a session: its partitions may soon move, and records would be processed twice.
            self._pause_timer = self._pause_timer or self._scheduler.after(
                self.config.session_s / 2, partial(self.fetcher.pause, True)
            )
            await backoff.sleep()
            await self._probe()
            self._on_contact()
        self._on_contact()
        assert isinstance(reply, expected)
        return reply

    async def _probe(self) -> None:
        probe = GroupHeartbeat(self.config.group, self._id, self._generation)
        try:
            await ask(self._router, probe, replies.Done, self._scheduler.new_deadline())
        except RejoinRequired as error:
            if error.code is Code.UNKNOWN_MEMBER and self._generation:
                raise
        except Unavailable as error:
            raise Unavailable(f"cannot keep a place in group {self.config.group}: {error}") from None

    def _on_contact(self) -> None:
        self._scheduler.cancel(self._pause_timer)
        self._pause_timer = 0
        self.fetcher.pause(self._stalled)

    def _new_id(self) -> str:
        return f"{self._name}-{self._router.random.getrandbits(64):016x}"
