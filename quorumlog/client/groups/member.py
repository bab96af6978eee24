"""The event loop's half of a consumer: it joins its group, keeps its place by heartbeats, rejoins, and leaves."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import anyio
from msgspec.msgpack import encode

from quorumlog.client.routing.exchange import Exchange, GroupMovedOn, ask
from quorumlog.client.routing.routes import ClientRouter, Route
from quorumlog.client.routing.scheduler import CLOSED, HURRY_S, Backoff, Callback, Done, Waiters
from quorumlog.client.writing.deliveries import Deliveries
from quorumlog.protocol import replies
from quorumlog.protocol.errors import PartitionLost, QuorumlogError, Unavailable
from quorumlog.protocol.groups import Offer
from quorumlog.protocol.replies import Assigned, Code, Failure, Joined, Reply
from quorumlog.protocol.requests import GroupHeartbeat, JoinGroup, LeaveGroup, SyncGroup

from .assignment import KIND, PROTOCOL, share_out
from .feed import Feed
from .owned_partitions import OwnedPartitions, unconfirmed
from .stalls import Stalls
from .terms import LONGEST_SESSION_S, Terms

R = TypeVar("R")

logger = logging.getLogger("quorumlog.client")

CONSUMER_CLOSED = "the consumer is closed"

_HEARTBEATS_PER_SESSION = 3
_RELAPSE_SESSIONS = 10  # a second stall that begins this soon after a drop is taken for the handler's habit


class GroupMember:
    """None of this waits for the user's code. `name` begins each of the ids that it draws."""

    def __init__(
        self,
        router: ClientRouter,
        route: Route,
        terms: Terms,
        deliveries: Deliveries,
        name: str,
        on_left: Callable[["GroupMember"], object],
    ) -> None:
        self.terms = terms
        self.feed = Feed(router, route, terms)
        self.owned = OwnedPartitions(router, route, terms, self.feed, deliveries, lambda: self._beating.cancel())
        self.stalls = Stalls(router.scheduler, terms.session_s, self._catch_up)
        self.left = False
        self.last_commit_error: Exception | None = None
        self._router = router
        self._scheduler = router.scheduler
        self._name = name
        self._on_left = on_left
        self._id, self._generation = self._new_id(), 0
        self._session_ms = round(terms.session_s * 1000)
        self._doubt = 0  # a timer that runs while the coordinator is out of reach
        self._behind = False  # the event loop has stalled, and no heartbeat has been answered since
        self._dropped_for_stall_at = -math.inf
        self._restart_watch = 0
        self._beating = anyio.CancelScope()
        self._timeout_scope = anyio.CancelScope()
        self._closing = anyio.Event()
        self._waiters = Waiters()
        self._scheduler.tasks.start_soon(self._run)

    def close(self, max_wait_s: float = math.inf) -> None:
        """Commit what is due, and leave. A later call may only shorten the timeout."""
        if not self.left:
            self.feed.halted = True
            self.feed.stop()
            self._timeout_scope.deadline = min(self._timeout_scope.deadline, self._scheduler.now() + max_wait_s)
            self._closing.set()

    def closed(self, max_wait_s: float, done: Done[None]) -> Callback:
        self.close(max_wait_s)
        return self._waiters.add(lambda: self.left, partial(done, None))

    def restart(self) -> None:
        """Its task was cancelled with all of the client's, and it may still have to commit and leave."""
        self._scheduler.cancel(self._restart_watch)
        self._timeout_scope = anyio.CancelScope(deadline=self._timeout_scope.deadline)
        self._scheduler.tasks.start_soon(self._run)

    async def _run(self) -> None:
        try:
            with self._timeout_scope:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._belong)  # to the last: a commit may have to outlast a rebalance
                    await self._closing.wait()
                    await self._commit_last()
                    tasks.cancel_scope.cancel()
                with suppress(QuorumlogError, RuntimeError):  # its session will end anyway
                    deadline = self._scheduler.now() + min(HURRY_S, self._scheduler.timeout_s)
                    await ask(self._router, LeaveGroup(self.terms.group, self._id), replies.Done, deadline)
        except BaseException:
            if self._scheduler.restartable and not self._scheduler.closed:
                self._restart_watch = self._scheduler.watch(math.inf, lambda _: self._end())
            else:
                self._end()
            raise
        self._end()

    def _end(self) -> None:
        self.owned.fail(Unavailable(CLOSED) if self._scheduler.closed else RuntimeError(CONSUMER_CLOSED))
        self._scheduler.cancel(self._doubt)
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

    async def _belong(self) -> None:
        try:
            while True:
                try:
                    await self._join()
                    await self._beat()
                except GroupMovedOn as news:
                    if news.code is Code.UNKNOWN_MEMBER:
                        self._note_dropped()
                        self.owned.lose_all()
                        self._id, self._generation = self._new_id(), 0
                    self._in_touch()
        except (QuorumlogError, RuntimeError) as error:
            self.owned.fail(error)

    async def _join(self) -> None:
        group, offers = self.terms.group, [Offer(PROTOCOL, encode(self.owned.claim()))]
        # Joining never waits for a handler, so a rebalance needs no more time than a session.
        join = JoinGroup(
            group, self._id, self._generation, KIND, offers, self._session_ms, self._session_ms, self._name
        )
        joined = await self._stand(join, Joined)
        self._generation = joined.generation
        sync = SyncGroup(group, self._id, self._generation, share_out(joined.members))
        self.owned.assign(self._id, self._generation, await self._stand(sync, Assigned))

    async def _beat(self) -> None:
        """Until it has given a partition up, and the group should know."""
        backoff = Backoff()
        while not self.owned.owes_join:
            wait_ms = 0 if self._behind else self._session_ms // _HEARTBEATS_PER_SESSION
            self._beating = anyio.CancelScope()
            with self._beating:
                await self._stand(GroupHeartbeat(self.terms.group, self._id, self._generation, wait_ms), replies.Done)
                if not wait_ms and self.owned.committing:  # another stall could outlast the commit's deadline
                    await backoff.sleep()
                elif not wait_ms:
                    backoff.reset()
                    self._behind, self.stalls.longest_s = False, 0
                    self._in_touch()

    def _catch_up(self) -> None:
        """Hand out nothing until the session is renewed, or the next handler would stall the loop again first."""
        if not self._behind:
            self._behind = True
            self.feed.pause(True)
            self._beating.cancel()

    def _note_dropped(self) -> None:
        """A handler that always blocks for longer than a session would get the same record for ever."""
        session_s, stall_s = self._session_ms / 1000, self.stalls.longest_s
        cause = f"it was out of touch for over {session_s:g} s"
        if stall_s >= session_s / 2:
            cause = f"its event loop was blocked or its process paused for {stall_s:.1f} s"
            now = self._scheduler.now()
            if now - stall_s - self._dropped_for_stall_at < _RELAPSE_SESSIONS * session_s:
                self._session_ms = round(min(3 * stall_s, LONGEST_SESSION_S) * 1000)
                cause += f", so its session is now {self._session_ms / 1000:.1f} s"
            self._dropped_for_stall_at = now
        logger.warning(
            "group %s dropped this consumer of %s: %s; it joins again, and uncommitted records are handled again",
            self.terms.group,
            self.terms.topic,
            cause,
        )

    async def _stand(self, request: JoinGroup | SyncGroup | GroupHeartbeat, expected: type[R]) -> R:
        """These are answered in the group's own time, so they have no deadline. After a failure, a probe has one."""

        def start(done: Done[Reply]) -> Callback:
            return Exchange(self._router, request, math.inf, done, once=True).cancel

        backoff = Backoff()
        while isinstance(reply := await self._scheduler.wait_for(start), Failure):
            # Its partitions may soon be another's, and what it handled from then on would be handled twice.
            self._doubt = self._doubt or self._scheduler.after(self.terms.session_s / 2, partial(self.feed.pause, True))
            await backoff.sleep()
            await self._probe()
            self._in_touch()
        self._in_touch()
        assert isinstance(reply, expected)
        return reply

    async def _probe(self) -> None:
        probe = GroupHeartbeat(self.terms.group, self._id, self._generation)
        try:
            await ask(self._router, probe, replies.Done, self._scheduler.new_deadline())
        except GroupMovedOn as news:
            if news.code is Code.UNKNOWN_MEMBER and self._generation:
                raise
        except Unavailable as error:
            raise Unavailable(f"cannot keep a place in group {self.terms.group}: {error}") from None

    def _in_touch(self) -> None:
        self._scheduler.cancel(self._doubt)
        self._doubt = 0
        self.feed.pause(self._behind)

    def _new_id(self) -> str:
        return f"{self._name}-{self._router.random.getrandbits(64):016x}"
