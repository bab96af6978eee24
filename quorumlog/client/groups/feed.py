"""Fetches ahead on the partitions that a member holds, as they come and go."""

import shlex
from collections import deque
from functools import partial

from quorumlog.client.reading.prefetch import BatchSlice, Cursor, Fetcher
from quorumlog.client.routing.routes import ClientRouter, Route
from quorumlog.client.routing.scheduler import Callback, Done, nothing
from quorumlog.protocol.cluster import PositionRange
from quorumlog.protocol.epochs import Cuts, current_epoch, resume_at
from quorumlog.protocol.errors import PositionOutOfRange
from quorumlog.protocol.groups import Lineage
from quorumlog.protocol.replies import Reply, Span
from quorumlog.protocol.requests import Consistency, Positions

from .terms import Terms

NOWHERE = -1


class AssignedPartition(Cursor):
    """One partition, from its assignment until it is given up or lost. Each figure is a next position.

    The consumer's thread and the event loop share it without a lock. The consumer raises `handed`, and only then looks
    at `active`; the loop clears `active`, and only then looks at `handed`. So one of them always sees the other.
    """

    def __init__(self, number: int, saved: int, lineage: Lineage | None = None) -> None:
        super().__init__(number, 0, saved, saved == NOWHERE, lineage.epoch if lineage else 0)
        self.cuts: Cuts = ()  # as of when it began
        self.lineage = lineage  # None if a broker or gateway of 0.1.0 has left it out
        # Written by the consumer.
        self.handed = saved
        self.done = saved
        self.written_off = False  # it is lost, and a commit has said so
        # Written by the loop.
        self.wanted = saved  # to be committed without delay
        self.committed = saved
        self.held = True
        self.commit_by: float | None = None  # for one that is leaving, and waits only for the user's commit


class Feed(Fetcher[AssignedPartition]):
    """The consumer, on any thread, takes from the left of `pieces`. `changes` counts the reasons to look again."""

    def __init__(self, router: ClientRouter, route: Route, terms: Terms) -> None:
        super().__init__(router, Consistency.LINEARIZABLE, None)
        self.pieces: deque[tuple[AssignedPartition, BatchSlice]] = deque()
        self.changes = 0
        self.at_end = False  # of all its partitions, with no more of them to come
        self.paused = False
        self.halted = False  # for good; any thread may set it
        self.on_change: Callback = nothing
        self._terms = terms
        self._route = route
        self._partition_id = route.partition_id
        self._following = terms.follow
        self._unfinished: dict[AssignedPartition, None] = {}
        self._settled = False

    def changed(self, seen: int, deadline: float, done: Done[None]) -> Callback:
        """Done once `changes` is past `seen`, or at the deadline."""
        scheduler = self._router.scheduler
        alarm = scheduler.watch(deadline, lambda _: self.wake())

        def woken() -> None:
            scheduler.cancel(alarm)
            done(None)

        def give_up() -> None:
            scheduler.cancel(alarm)
            stop_waiting()

        stop_waiting = self._waiters.add(lambda: self.changes != seen, woken)
        return give_up

    def wake(self) -> None:
        self.changes += 1
        super().wake()

    def add(self, assigned_partition: AssignedPartition) -> None:
        self._cursors[assigned_partition.number] = assigned_partition
        self._unfinished[assigned_partition] = None
        if not self.over:
            request, deadline = (
                Positions(self._partition_id(assigned_partition.number)),
                self._router.scheduler.new_deadline(),
            )
            self._ask(assigned_partition, request, deadline, partial(self._begin, assigned_partition))

    def drop(self, assigned_partition: AssignedPartition) -> None:
        """Follow it with `settle`."""
        if assigned_partition.active:
            assigned_partition.active = False
            assigned_partition.cancel()
            del self._cursors[assigned_partition.number]
            self._fetching.pop(assigned_partition, None)
            self._unfinished.pop(assigned_partition, None)

    def settle(self, settled: bool) -> None:
        """Whether the member has all the partitions that are due to it. Unsettle it before changing them."""
        self._settled = settled
        self._pump()
        self._check_end()

    def pause(self, paused: bool) -> None:
        if paused != self.paused:
            self.paused = paused
            self.wake()

    def _begin(self, assigned_partition: AssignedPartition, span: Reply | Exception) -> None:
        if isinstance(span, Exception):
            self.stop(span)
            return
        assert isinstance(span, Span)
        if (
            assigned_partition.lineage
            and (position := resume_at(span.cuts, assigned_partition.position, assigned_partition.epoch))
            < assigned_partition.position
        ):
            self._was_cut(assigned_partition, position)
            return
        assigned_partition.epoch, assigned_partition.cuts = current_epoch(span.cuts), span.cuts
        if assigned_partition.position == NOWHERE:
            assigned_partition.wanted = span.start  # saved at once, or retention could pass the group here unnoticed
            self.on_change()
        assigned_partition.floating |= self._terms.skip_expired
        if assigned_partition.position > span.end or (
            assigned_partition.position < span.start and not assigned_partition.floating
        ):
            self.stop(
                self._out_of_range(
                    assigned_partition.position, PositionRange(assigned_partition.number, span.start, span.end)
                )
            )
            return
        assigned_partition.position, assigned_partition.end = max(assigned_partition.position, span.start), span.end
        self._ready.append(assigned_partition)
        self._pump()

    def _deliver(self, cursor: AssignedPartition, piece: BatchSlice) -> None:
        cursor.floating = self._terms.skip_expired
        self.pieces.append((cursor, piece))

    def _was_cut(self, cursor: AssignedPartition, position: int) -> None:
        """Give the partition up, and get the right position by joining again.

        The coordinator has dropped this member too, unless the cut is an old one that a gateway of 0.1.0 had hidden.
        """
        self._settled = False
        self.drop(cursor)
        self.on_change()

    def _reached_end(self, cursor: AssignedPartition) -> None:
        del self._unfinished[cursor]
        self._check_end()

    def _check_end(self) -> None:
        self.at_end = self._settled and not self._following and not self._unfinished
        self.wake()

    def _out_of_range(self, position: int, held: PositionRange) -> Exception:
        topic, group = self._terms.topic, self._terms.group
        reset = f"quorumlog group reset {shlex.quote(group)} --topic {topic} --partition {held.partition} --to"
        if position > held.end:
            what = f"group {group} is at position {position} of {topic}/{held.partition}, which ends at {held.end}"
            message = f"{what}; stop its consumers and run `{reset} latest`"
        else:
            what = f"retention deleted positions {position}-{held.start - 1} of {topic}/{held.partition}"
            cure = f"to go on without them, stop its consumers and run `{reset} earliest`"
            message = f"{what} before group {group} had handled them; {cure}"
        return PositionOutOfRange(message, held.start, held.end)
