"""The partitions that a member holds: it commits their positions, and gives each up only after its last commit."""

from collections.abc import Iterable
from functools import partial

from quorumlog.client.routing.exchange import Exchange, GroupMovedOn, gave_up
from quorumlog.client.routing.routes import ClientRouter, Route
from quorumlog.client.routing.scheduler import Callback, Done, Waiters, nothing
from quorumlog.client.writing.deliveries import Deliveries
from quorumlog.protocol.errors import OutcomeUnknown, PartitionLost, Unavailable
from quorumlog.protocol.groups import SavedPosition
from quorumlog.protocol.replies import Assigned, Reply
from quorumlog.protocol.requests import CommitPositions

from .assignment import GRANTS, StickyOffer
from .feed import NOWHERE, AssignedPartition, Feed
from .terms import Terms

COMMIT_INTERVAL_S = 0.5

Targets = dict[AssignedPartition, int]


class OwnedPartitions:
    """One commit is in flight at a time. `on_release` is called when partitions have been given up."""

    def __init__(
        self, router: ClientRouter, route: Route, terms: Terms, feed: Feed, deliveries: Deliveries, on_release: Callback
    ) -> None:
        self.owes_join = False  # its share has partitions that it has given up, or the topic has gained some
        self._router = router
        self._scheduler = router.scheduler
        self._route = route
        self._terms = terms
        self._feed = feed
        self._deliveries = deliveries
        self._on_release = on_release
        self._assigned_partitions: dict[int, AssignedPartition] = {}
        self._member, self._generation = "", 0  # of the last assignment
        self._in_flight: Exchange | None = None
        self._flushing = False  # the next commit is waiting for the client's producers
        self._failure: Exception | None = None
        self._waiters = Waiters()
        self._timer = self._scheduler.after(COMMIT_INTERVAL_S, self._tick)
        self._claimed_partitions = 0
        self._unwatch = router.watch(route, self._notice_growth)
        feed.on_change = self.tend

    @property
    def committing(self) -> bool:
        return self._failure is None and (self._flushing or self._in_flight is not None)

    def claim(self) -> StickyOffer:
        kept = sorted(
            (it for it in self._assigned_partitions.values() if it.active), key=lambda it: it.handed <= it.done
        )
        leaving = [it.number for it in self._assigned_partitions.values() if not it.active]
        self._claimed_partitions = self._route.topic.partitions
        return StickyOffer(self._route.topic.id, self._route.topic.partitions, [it.number for it in kept], leaving)

    def assign(self, member: str, generation: int, assigned: Assigned) -> None:
        grant = GRANTS.decode(assigned.share.data)
        numbers = dict.fromkeys(partition.number for partition in assigned.share.partitions or ())
        saved = {it.partition.number: it.position for it in assigned.positions}
        lineages = {it.partition.number: it for it in assigned.lineages}
        leaving = set(grant.leaving)
        self._member, self._generation = member, generation
        self._feed.settle(False)
        self._forfeit([it for it in self._assigned_partitions.values() if it.number not in numbers])
        for number in numbers:
            if assigned_partition := self._assigned_partitions.get(number):
                if number in leaving:
                    self._feed.drop(assigned_partition)
            elif number not in leaving:
                self._assigned_partitions[number] = AssignedPartition(
                    number, saved.get(number, NOWHERE), lineages.get(number)
                )
                self._feed.add(self._assigned_partitions[number])
        self.owes_join = (
            len(self._assigned_partitions) < len(numbers) or self._claimed_partitions < self._route.topic.partitions
        )
        self._feed.settle(not grant.awaits)
        self.tend()

    def lose_all(self) -> None:
        self._feed.settle(False)
        self._forfeit(list(self._assigned_partitions.values()))

    def fail(self, error: Exception) -> None:
        """Nothing more can be committed, so nothing more is handed out."""
        if self._failure is None:
            self._failure = error
            self._scheduler.cancel(self._timer)
            self._unwatch()
            if self._in_flight:
                self._in_flight.cancel()
            self._feed.settle(False)
            for assigned_partition in self._assigned_partitions.values():
                self._feed.drop(assigned_partition)
            self._feed.stop(error)
            self._waiters.wake()

    def uncommitted(self) -> Targets:
        """What is due to be committed, sooner or later."""
        auto = self._terms.auto_commit
        goals = ((it, max(it.wanted, it.done) if auto else it.wanted) for it in self._assigned_partitions.values())
        return {
            assigned_partition: position
            for assigned_partition, position in goals
            if position > assigned_partition.committed
        }

    def commit(self, targets: Targets, done: Done[None]) -> Callback:
        """Those that are still held are committed even if others are lost."""

        def missing() -> list[AssignedPartition]:
            return [
                assigned_partition
                for assigned_partition, position in targets.items()
                if assigned_partition.committed < position
            ]

        def finish(outcome: Exception | None) -> None:
            give_up()
            done(outcome)

        def give_up() -> None:
            self._scheduler.cancel(watch)
            stop_waiting()

        def expire(reason: str | None) -> None:
            problem = self._in_flight.problem() if self._in_flight else "the group is sharing its partitions out again"
            if self._flushing:
                problem = "this client's producers have records that are not yet acknowledged"
            finish(unconfirmed(gave_up(self._router, reason, problem)))

        for assigned_partition, position in targets.items():
            assigned_partition.wanted = max(assigned_partition.wanted, position)
        self.tend()
        watch = self._scheduler.watch(self._scheduler.new_deadline(), expire)
        stop_waiting: Callback = nothing
        stop_waiting = self._waiters.add(
            lambda: self._failure is not None or not any(assigned_partition.held for assigned_partition in missing()),
            lambda: finish(self._verdict(missing())),
        )
        return give_up

    def tend(self, *, routine: bool = False) -> None:
        """Give up what can go, and commit if something waits for that."""
        if self._failure:
            return
        self._release()
        if self._in_flight is None and not self._flushing and (targets := self.uncommitted()):
            if not routine and all(it.active and it.wanted <= it.committed for it in targets):
                return
            # The positions are read first, so whatever their handlers sent is among what the producers now hold.
            self._flushing = True
            self._deliveries.when_durable(partial(self._send, targets))

    def _send(self, targets: Targets) -> None:
        self._flushing = False
        targets = {
            assigned_partition: position for assigned_partition, position in targets.items() if assigned_partition.held
        }
        if self._failure or not targets:
            self.tend()
            return
        positions = [SavedPosition(self._route.partition_id(it.number), at) for it, at in targets.items()]
        request = CommitPositions(self._terms.group, self._member, self._generation, positions)
        answered = partial(self._answered, request, targets)
        self._in_flight = Exchange(self._router, request, self._scheduler.new_deadline(), answered)

    def _notice_growth(self) -> None:
        self.owes_join = True
        self._on_release()

    def _tick(self) -> None:
        self._timer = self._scheduler.after(COMMIT_INTERVAL_S, self._tick)
        self.tend(routine=True)

    def _answered(self, request: CommitPositions, targets: Targets, outcome: Reply | Exception) -> None:
        self._in_flight = None
        if isinstance(outcome, GroupMovedOn):
            # Heartbeats meet the same news. The assignment that follows shows what is still held.
            if (request.member, request.generation) != (self._member, self._generation):
                self.tend()
        elif isinstance(outcome, OutcomeUnknown):
            self.fail(Unavailable(f"cannot commit for group {self._terms.group}: {outcome}"))
        elif isinstance(outcome, Exception):
            self.fail(outcome)
        else:
            for assigned_partition, position in targets.items():
                assigned_partition.committed = position
            self._waiters.wake()
            self.tend()

    def _release(self) -> None:
        if finished := [it for it in self._assigned_partitions.values() if not it.active and self._may_go(it)]:
            self._forfeit(finished)
            self.owes_join = True
            self._on_release()

    def _may_go(self, assigned_partition: AssignedPartition) -> bool:
        handed = assigned_partition.handed
        if assigned_partition.committed >= handed:
            return True
        if (
            self._terms.auto_commit
            or assigned_partition.done < handed
            or assigned_partition.wanted > assigned_partition.committed
        ):
            return False
        # The user commits, and may be waiting for more records first. These may never come.
        if assigned_partition.commit_by is None:
            assigned_partition.commit_by = self._scheduler.now() + self._terms.session_s
        return self._scheduler.now() >= assigned_partition.commit_by

    def _forfeit(self, assigned_partitions: Iterable[AssignedPartition]) -> None:
        for assigned_partition in assigned_partitions:
            self._feed.drop(assigned_partition)
            assigned_partition.held = False
            del self._assigned_partitions[assigned_partition.number]
        self._waiters.wake()

    def _verdict(self, missing: list[AssignedPartition]) -> Exception | None:
        if not missing:
            return None
        if any(assigned_partition.held for assigned_partition in missing):
            return unconfirmed(str(self._failure)) if isinstance(self._failure, Unavailable) else self._failure
        return lost(self._terms, [assigned_partition.number for assigned_partition in missing])


def unconfirmed(why: str) -> OutcomeUnknown:
    return OutcomeUnknown(f"the commit was not confirmed, so its records may be handled again: {why}")


def lost(terms: Terms, numbers: list[int]) -> PartitionLost:
    names = ", ".join(f"{terms.topic}/{number}" for number in sorted(numbers))
    return PartitionLost(
        f"this consumer lost {names} before it committed, so group {terms.group} will handle those records again; "
        f"it was out of touch, or kept a partition that had to move, for over session_timeout ({terms.session_s:g} s)"
    )
