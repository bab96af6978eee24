"""Fetches ahead on a consumer's partitions, which change as the group rebalances."""

import shlex
from collections import deque
from functools import partial

from quorumlog.client.reading.prefetch import BatchSlice, Cursor, Fetcher
from quorumlog.client.routing.routes import ClientRouter, Route
from quorumlog.client.routing.scheduler import Callback, OnDone, nothing
from quorumlog.protocol.cluster import PositionRange
from quorumlog.protocol.epochs import Cuts, current_epoch, resume_at
from quorumlog.protocol.errors import PositionOutOfRange
from quorumlog.protocol.groups import Lineage
from quorumlog.protocol.replies import Reply, Span
from quorumlog.protocol.requests import Consistency, Positions

from .config import ConsumerConfig

NO_POSITION = -1


class AssignedPartition(Cursor):
    """One partition, from its assignment to this member until it is revoked or lost.

    `handed`, `done`, `wanted` and `committed` are each the position after the last such record.

    The consumer's thread and the event loop share this without a lock, and no record may be handed out of a partition
    that is being revoked. So the consumer raises `handed` and then reads `active`, while the loop clears `active` and
    then reads `handed`. Whichever comes second sees the other's write.
    """

    def __init__(self, number: int, saved: int, lineage: Lineage | None = None) -> None:
        super().__init__(number, 0, saved, saved == NO_POSITION, lineage.epoch if lineage else 0)
        self.cuts: Cuts = ()  # the partition's forced recoveries, as of the assignment
        self.lineage = lineage  # None if a broker or gateway of 0.1.0 has left it out
        # Written by the consumer.
        self.handed = saved  # given to the application
        self.done = saved  # processed by the application
        self.loss_reported = False  # a commit has raised PartitionLost for it
        # Written by the loop.
        self.wanted = saved  # to be committed without delay
        self.committed = saved
        self.held = True  # still this member's, though it may be inactive and about to be revoked
        self.commit_by: float | None = None  # when revoking it stops waiting for the application's commit


class ConsumerFetcher(Fetcher[AssignedPartition]):
    """Queues fetched batches in `slices`, which the consumer takes from the left on any thread.

    `changes` goes up whenever a waiting consumer should look again.
    """

    def __init__(self, router: ClientRouter, route: Route, config: ConsumerConfig) -> None:
        super().__init__(router, Consistency.LINEARIZABLE, None)
        self.slices: deque[tuple[AssignedPartition, BatchSlice]] = deque()
        self.changes = 0
        self.at_end = False  # every partition is read to its end, and no more will be assigned
        self.paused = False
        self.halted = False  # for good; any thread may set it
        self.on_change: Callback = nothing
        self._config = config
        self._route = route
        self._partition_id = route.partition_id
        self._following = config.follow
        self._unfinished: dict[AssignedPartition, None] = {}
        self._assignment_complete = False

    def changed(self, seen: int, deadline: float, done: OnDone[None]) -> Callback:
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

    def add(self, partition: AssignedPartition) -> None:
        self._cursors[partition.number] = partition
        self._unfinished[partition] = None
        if not self.over:
            request, deadline = Positions(self._partition_id(partition.number)), self._router.scheduler.new_deadline()
            self._ask(partition, request, deadline, partial(self._begin, partition))

    def drop(self, partition: AssignedPartition) -> None:
        """Stop fetching the partition and handing out its records. Call `set_assignment_complete` afterwards."""
        if partition.active:
            partition.active = False
            partition.cancel()
            del self._cursors[partition.number]
            self._fetching.pop(partition, None)
            self._unfinished.pop(partition, None)

    def set_assignment_complete(self, complete: bool) -> None:
        """Say whether the member has all the partitions that it is due.

        Pass False before changing them, or a consumer that does not follow could take the gap for its end.
        """
        self._assignment_complete = complete
        self._pump()
        self._check_end()

    def pause(self, paused: bool) -> None:
        if paused != self.paused:
            self.paused = paused
            self.wake()

    def _begin(self, partition: AssignedPartition, span: Reply | Exception) -> None:
        if isinstance(span, Exception):
            self.stop(span)
            return
        assert isinstance(span, Span)
        if (
            partition.lineage
            and (position := resume_at(span.cuts, partition.position, partition.epoch)) < partition.position
        ):
            self._on_truncation(partition, position)
            return
        partition.epoch, partition.cuts = current_epoch(span.cuts), span.cuts
        if partition.position == NO_POSITION:
            partition.wanted = span.start  # saved at once, or retention could pass the group here unnoticed
            self.on_change()
        partition.floating |= self._config.skip_expired
        if partition.position > span.end or (partition.position < span.start and not partition.floating):
            self.stop(self._out_of_range(partition.position, PositionRange(partition.number, span.start, span.end)))
            return
        partition.position, partition.end = max(partition.position, span.start), span.end
        self._ready.append(partition)
        self._pump()

    def _deliver(self, cursor: AssignedPartition, batch_slice: BatchSlice) -> None:
        cursor.floating = self._config.skip_expired
        self.slices.append((cursor, batch_slice))

    def _on_truncation(self, cursor: AssignedPartition, position: int) -> None:
        """Release the partition, and get the right position by joining again.

        The coordinator has dropped this member too, unless the truncation is an old one that a gateway of 0.1.0 hid.
        """
        self._assignment_complete = False
        self.drop(cursor)
        self.on_change()

    def _reached_end(self, cursor: AssignedPartition) -> None:
        del self._unfinished[cursor]
        self._check_end()

    def _check_end(self) -> None:
        self.at_end = self._assignment_complete and not self._following and not self._unfinished
        self.wake()

    def _out_of_range(self, position: int, held: PositionRange) -> Exception:
        topic, group = self._config.topic, self._config.group
        reset = f"quorumlog group reset {shlex.quote(group)} --topic {topic} --partition {held.partition} --to"
        if position > held.end:
            what = f"group {group} is at position {position} of {topic}/{held.partition}, which ends at {held.end}"
            message = f"{what}; stop its consumers and run `{reset} latest`"
        else:
            what = f"retention deleted positions {position}-{held.start - 1} of {topic}/{held.partition}"
            cure = f"to go on without them, stop its consumers and run `{reset} earliest`"
            message = f"{what} before group {group} had handled them; {cure}"
        return PositionOutOfRange(message, held.start, held.end)
