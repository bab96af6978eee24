"""The partitions that a member owns: it commits their positions, and releases each only after its last commit."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from quorumlog.client.routing.exchange import Exchange, RejoinRequired, gave_up
from quorumlog.client.routing.routes import ClientRouter, Route
from quorumlog.client.routing.scheduler import Callback, OnDone, Waiters, nothing
from quorumlog.client.writing.deliveries import Deliveries
from quorumlog.protocol.errors import OutcomeUnknown, PartitionLost, Unavailable
from quorumlog.protocol.groups import SavedPosition
from quorumlog.protocol.replies import Assigned, Reply
from quorumlog.protocol.requests import CommitPositions

from .assignment import SHARE_DECODER, StickyOffer
from .config import ConsumerConfig
from .fetcher import NO_POSITION, AssignedPartition, ConsumerFetcher

COMMIT_INTERVAL_S = 0.5

Targets = dict[AssignedPartition, int]


@dataclass(eq=False, repr=False)
class OwnedPartitions:
    """One commit is in flight at a time. `on_release` is called when the member must join its group again."""

    _router: ClientRouter
    _route: Route
    _config: ConsumerConfig
    _fetcher: ConsumerFetcher
    _deliveries: Deliveries
    _on_release: Callback

    def __post_init__(self) -> None:
        self.needs_rejoin = False  # its share has partitions that it has given up, or the topic has gained some
        self._scheduler = self._router.scheduler
        self._partitions: dict[int, AssignedPartition] = {}
        self._member, self._generation = "", 0  # of the last assignment
        self._in_flight: Exchange | None = None
        self._flushing = False  # the next commit is waiting for the client's producers
        self._failure: Exception | None = None
        self._waiters = Waiters()
        self._timer = self._scheduler.after(COMMIT_INTERVAL_S, self._tick)
        self._offered_partitions = 0
        self._unwatch = self._router.watch(self._route, self._on_partitions_added)
        self._fetcher.on_change = self.maybe_commit

    @property
    def committing(self) -> bool:
        return self._failure is None and (self._flushing or self._in_flight is not None)

    def offer(self) -> StickyOffer:
        """What to send with the next join. Partitions with records in hand come first, so they move last."""
        kept = sorted((it for it in self._partitions.values() if it.active), key=lambda it: it.handed <= it.done)
        leaving = [it.number for it in self._partitions.values() if not it.active]
        self._offered_partitions = self._route.topic.partitions
        return StickyOffer(self._route.topic.id, self._route.topic.partitions, [it.number for it in kept], leaving)

    def assign(self, member: str, generation: int, assigned: Assigned) -> None:
        """Apply a new generation's share: drop what is lost, begin revoking what leaves, and fetch what is new."""
        share = SHARE_DECODER.decode(assigned.share.data)
        numbers = dict.fromkeys(partition.number for partition in assigned.share.partitions or ())
        saved = {it.partition.number: it.position for it in assigned.positions}
        lineages = {it.partition.number: it for it in assigned.lineages}
        leaving = set(share.leaving)
        self._member, self._generation = member, generation
        self._fetcher.set_assignment_complete(False)
        self._remove([it for it in self._partitions.values() if it.number not in numbers])
        for number in numbers:
            if partition := self._partitions.get(number):
                if number in leaving:
                    self._fetcher.drop(partition)
            elif number not in leaving:
                self._partitions[number] = AssignedPartition(
                    number, saved.get(number, NO_POSITION), lineages.get(number)
                )
                self._fetcher.add(self._partitions[number])
        self.needs_rejoin = (
            len(self._partitions) < len(numbers) or self._offered_partitions < self._route.topic.partitions
        )
        self._fetcher.set_assignment_complete(not share.awaits)
        self.maybe_commit()

    def lose_all(self) -> None:
        self._fetcher.set_assignment_complete(False)
        self._remove(list(self._partitions.values()))

    def fail(self, error: Exception) -> None:
        """Nothing more can be committed, so nothing more is handed out."""
        if self._failure is None:
            self._failure = error
            self._scheduler.cancel(self._timer)
            self._unwatch()
            if self._in_flight:
                self._in_flight.cancel()
            self._fetcher.set_assignment_complete(False)
            for partition in self._partitions.values():
                self._fetcher.drop(partition)
            self._fetcher.stop(error)
            self._waiters.wake()

    def uncommitted(self) -> Targets:
        """The positions that are due to be committed, now or at the next interval."""
        auto = self._config.auto_commit
        goals = ((it, max(it.wanted, it.done) if auto else it.wanted) for it in self._partitions.values())
        return {partition: position for partition, position in goals if position > partition.committed}

    def commit(self, targets: Targets, done: OnDone[None]) -> Callback:
        """Wait until these positions are committed. Partitions still owned are committed even if others are lost."""

        def missing() -> list[AssignedPartition]:
            return [partition for partition, position in targets.items() if partition.committed < position]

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

        for partition, position in targets.items():
            partition.wanted = max(partition.wanted, position)
        self.maybe_commit()
        watch = self._scheduler.watch(self._scheduler.new_deadline(), expire)
        stop_waiting: Callback = nothing
        stop_waiting = self._waiters.add(
            lambda: self._failure is not None or not any(partition.held for partition in missing()),
            lambda: finish(self._commit_error(missing())),
        )
        return give_up

    def maybe_commit(self, *, routine: bool = False) -> None:
        """Release the partitions that are finished with, and commit if something waits for that or it is `routine`."""
        if self._failure:
            return
        self._revoke_finished()
        if self._in_flight is None and not self._flushing and (targets := self.uncommitted()):
            if not routine and all(it.active and it.wanted <= it.committed for it in targets):
                return
            # An input is committed only once its outputs are durable. The positions were read first, so the producers
            # already hold everything that was sent while those records were processed.
            self._flushing = True
            self._deliveries.when_durable(partial(self._send, targets))

    def _send(self, targets: Targets) -> None:
        self._flushing = False
        targets = {partition: position for partition, position in targets.items() if partition.held}
        if self._failure or not targets:
            self.maybe_commit()
            return
        positions = [SavedPosition(self._route.partition_id(it.number), at) for it, at in targets.items()]
        request = CommitPositions(self._config.group, self._member, self._generation, positions)
        answered = partial(self._answered, request, targets)
        self._in_flight = Exchange(self._router, request, self._scheduler.new_deadline(), answered)

    def _on_partitions_added(self) -> None:
        self.needs_rejoin = True
        self._on_release()

    def _tick(self) -> None:
        self._timer = self._scheduler.after(COMMIT_INTERVAL_S, self._tick)
        self.maybe_commit(routine=True)

    def _answered(self, request: CommitPositions, targets: Targets, outcome: Reply | Exception) -> None:
        self._in_flight = None
        if isinstance(outcome, RejoinRequired):
            # The heartbeat gets the same error and rejoins. The next assignment shows what is still owned.
            if (request.member, request.generation) != (self._member, self._generation):
                self.maybe_commit()
        elif isinstance(outcome, OutcomeUnknown):
            self.fail(Unavailable(f"cannot commit for group {self._config.group}: {outcome}"))
        elif isinstance(outcome, Exception):
            self.fail(outcome)
        else:
            for partition, position in targets.items():
                partition.committed = position
            self._waiters.wake()
            self.maybe_commit()

    def _revoke_finished(self) -> None:
        if finished := [it for it in self._partitions.values() if not it.active and self._can_revoke(it)]:
            self._remove(finished)
            self.needs_rejoin = True
            self._on_release()

    def _can_revoke(self, partition: AssignedPartition) -> bool:
        """A partition moves only once all that was handed out is committed, or its next owner would repeat it."""
        handed = partition.handed
        if partition.committed >= handed:
            return True
        if self._config.auto_commit or partition.done < handed or partition.wanted > partition.committed:
            return False
        # The application commits by hand, and may be waiting for records that never come. Give it one session.
        if partition.commit_by is None:
            partition.commit_by = self._scheduler.now() + self._config.session_s
        return self._scheduler.now() >= partition.commit_by

    def _remove(self, partitions: Iterable[AssignedPartition]) -> None:
        for partition in partitions:
            self._fetcher.drop(partition)
            partition.held = False
            del self._partitions[partition.number]
        self._waiters.wake()

    def _commit_error(self, missing: list[AssignedPartition]) -> Exception | None:
        if not missing:
            return None
        if any(partition.held for partition in missing):
            return unconfirmed(str(self._failure)) if isinstance(self._failure, Unavailable) else self._failure
        return lost(self._config, [partition.number for partition in missing])


def unconfirmed(why: str) -> OutcomeUnknown:
    return OutcomeUnknown(f"the commit was not confirmed, so its records may be handled again: {why}")


def lost(config: ConsumerConfig, numbers: list[int]) -> PartitionLost:
    names = ", ".join(f"{config.topic}/{number}" for number in sorted(numbers))
    return PartitionLost(
        f"this consumer lost {names} before it committed, so group {config.group} will handle those records again; "
        f"it was out of touch, or kept a partition that had to move, for over session_timeout ({config.session_s:g} s)"
    )
