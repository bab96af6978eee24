"""One group's membership at its coordinator, by Kafka's rules for joining, syncing and generations.

    any change -> JOINING -> all have joined, or time is up -> SYNCING -> the leader's shares commit -> STABLE

Only the last step is replicated. A new coordinator starts from there, and gives every member a fresh session.
"""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from quorumlog.partitions.replica.proposals import no_leader
from quorumlog.partitions.replica.system_partition import SystemPartition
from quorumlog.protocol.groups import Lineage, MemberView, Offer, Phase, Share
from quorumlog.protocol.limits import MAX_GROUP_DATA_BYTES, MAX_GROUP_MEMBERS
from quorumlog.protocol.replies import Abandon, Assigned, Code, Done, Failure, Joined, Reply, Respond
from quorumlog.protocol.requests import GroupHeartbeat, JoinGroup, SyncGroup
from quorumlog.runtime.clock import Alarm, Clock

from .state import Generation, GroupsState, MemberEntry, SetGeneration, may_hold, stale_generation, unknown_member


class _MemberSession:
    """One member. It has at most one request waiting, and cannot expire while that is a join or a sync."""

    def __init__(self, entry: MemberEntry) -> None:
        self.entry = entry
        self.waiting: Respond | None = None
        self.known_generation = 0  # the latest that it has shown it was told of
        self.alarm = Alarm(lambda: None)  # for the session
        self.held_heartbeat: Alarm | None = None

    @property
    def in_rebalance(self) -> bool:
        return self.waiting is not None and self.held_heartbeat is None


class GroupMembership:
    """`on_empty` is called once the group has no members and that has committed."""

    def __init__(
        self, name: str, store: SystemPartition[GroupsState], clock: Clock, on_empty: Callable[[], object]
    ) -> None:
        stored = store.state.group(name).generation
        self.name = name
        self.generation, self.kind, self.protocol = stored.number, stored.kind, stored.protocol
        self.phase = Phase.STABLE if stored.members else Phase.EMPTY
        self.members = {entry.id: _MemberSession(entry) for entry in stored.members}  # the group's leader first
        self._store = store
        self._clock = clock
        self._on_empty = on_empty
        self._deadline = Alarm(lambda: None)  # for the phase
        self._storing = False
        self._rebalancing = Failure(Code.REBALANCING, f"group {name} is sharing its partitions out again")
        for member in self.members.values():
            self._renew(member)

    def join(self, request: JoinGroup, respond: Respond) -> Abandon | None:
        if refusal := self._refuse_join(request):
            respond(refusal)
            return None
        member = self.members.get(request.member)
        # A member that was dropped, or a late retry (below), would claim partitions that it no longer holds.
        if member is None and request.generation != 0:
            respond(unknown_member(self.name))
            return None
        if request.generation is None:  # as in Kafka, only the leader can ask to share out again for no reason
            missed_answer = self.phase is Phase.SYNCING or member is not self._leader
        elif member and request.generation < member.known_generation:  # an old try, which was slow to arrive
            respond(stale_generation(self.name))
            return None
        else:
            missed_answer = request.generation < self.generation
        if member and missed_answer and self.phase is not Phase.JOINING and member.entry.offers == request.offers:
            self._answer(member, self._rebalancing)
            respond(self._joined(member))
            return None
        entry = MemberEntry(request.member, request.client, request.offers, request.session_ms, request.rebalance_ms)
        member = self.members.setdefault(request.member, _MemberSession(entry))
        member.entry, self.kind = replace(entry, share=member.entry.share), request.kind
        self._rebalance()
        abandon = self._hold(member, respond)
        self._finish_joining()
        return abandon

    def sync(self, request: SyncGroup, respond: Respond) -> Abandon | None:
        if (member := self._current_member(request, respond)) is None:
            return None
        if self.phase is Phase.STABLE:
            respond(self._assigned(member))
            return None
        if member is self._leader and _overlap(request.shares):
            respond(Failure(Code.REJECTED, f"the leader of group {self.name} gave out a partition twice"))
            return None
        abandon = self._hold(member, respond)
        if member is self._leader and not self._storing:
            shares = {share.member: share for share in request.shares}
            self._save([replace(it.entry, share=shares.get(n, Share(n, []))) for n, it in self.members.items()])
        return abandon

    def heartbeat(self, request: GroupHeartbeat, respond: Respond) -> Abandon | None:
        if (member := self._current_member(request, respond)) is None:
            return None
        if not request.wait_ms or member.in_rebalance:
            respond(Done())
            return None
        abandon = self._hold(member, respond)
        wait_s = min(request.wait_ms, member.entry.session_ms / 2) / 1000
        member.held_heartbeat = self._clock.call_at(self._clock.now() + wait_s, partial(self._answer, member, Done()))
        self._renew(member)
        return abandon

    def refuse_commit(self, generation: int) -> Failure | None:
        """Have the member retry if its generation is not logged yet: the log would refuse it as an unknown member."""
        unlogged = generation == self.generation != self._store.state.group(self.name).generation.number
        return self._rebalancing if unlogged else None

    def remove(self, *member_ids: str) -> None:
        gone = [self.members.pop(member_id) for member_id in member_ids if member_id in self.members]
        for member in gone:
            self._answer(member, unknown_member(self.name))
            member.alarm.cancel()
        if gone:
            self._rebalance()
            self._finish_joining()

    def may_hold(self, topic_id: str, topic: str | None) -> bool:
        return may_hold(self.kind, [member.entry for member in self.members.values()], topic_id, topic)

    def views(self) -> list[MemberView]:
        def offered(entry: MemberEntry) -> bytes:
            return next((offer.data for offer in entry.offers if offer.protocol == self.protocol), b"")

        entries = (member.entry for member in self.members.values())
        return [MemberView(it.id, it.client, offered(it), it.share) for it in entries]

    def close(self, failure: Failure) -> None:
        """This broker is no longer the coordinator."""
        self._deadline.cancel()
        self.generation = -1  # so that a save that is under way changes nothing here
        for member in self.members.values():
            self._answer(member, failure)
            member.alarm.cancel()

    @property
    def _leader(self) -> _MemberSession:
        return next(iter(self.members.values()))

    def _refuse_join(self, request: JoinGroup) -> Failure | None:
        others = [member.entry for member in self.members.values() if member.entry.id != request.member]
        common = _common_protocols([request.offers, *(other.offers for other in others)])
        if not common or (others and request.kind != self.kind):
            return Failure(Code.INCONSISTENT_GROUP, f"group {self.name} is in use by another kind of consumer")
        if len(others) >= MAX_GROUP_MEMBERS:
            return Failure(Code.REJECTED, f"a group has up to {MAX_GROUP_MEMBERS:,} members")
        offers = [offer for offers in (request.offers, *(other.offers for other in others)) for offer in offers]
        if sum(len(offer.protocol) + len(offer.data) for offer in offers) > MAX_GROUP_DATA_BYTES:
            return Failure(Code.REJECTED, "what the members of a group say of themselves is limited to 4 MiB")
        return None

    def _current_member(self, request: SyncGroup | GroupHeartbeat, respond: Respond) -> _MemberSession | None:
        member = self.members.get(request.member)
        if member is None:
            respond(unknown_member(self.name))
        elif request.generation != self.generation:
            respond(stale_generation(self.name))
        else:
            member.known_generation = self.generation
            self._renew(member)
            if self.phase is not Phase.JOINING:
                return member
            respond(self._rebalancing)
        return None

    # Phases.

    def _rebalance(self) -> None:
        if self.phase is not Phase.JOINING:
            self._enter(Phase.JOINING, lambda: [n for n, member in self.members.items() if not member.in_rebalance])
            for member in self.members.values():
                self._answer(member, self._rebalancing)

    def _finish_joining(self) -> None:
        if not all(member.in_rebalance for member in self.members.values()):
            return
        self.generation += 1
        if not self.members:
            self._enter(Phase.EMPTY)
            self._save([])
            return
        self.protocol = _common_protocols([member.entry.offers for member in self.members.values()])[0]
        self._enter(Phase.SYNCING, lambda: [self._leader.entry.id])
        for member in self.members.values():
            self._answer(member, self._joined(member))

    def _save(self, entries: list[MemberEntry]) -> None:
        self._storing = True
        generation = Generation(self.generation, self.kind, self.protocol, entries)
        self._store.submit(SetGeneration(self.name, generation), partial(self._saved, self.generation))

    def _saved(self, generation: int, reply: Reply) -> None:
        if generation != self.generation or self.phase is Phase.JOINING:
            return
        self._storing = False
        stored = self._store.state.group(self.name).generation
        if self.phase is Phase.EMPTY:
            if isinstance(reply, Failure):
                self._deadline = self._clock.call_at(self._clock.now() + 1, partial(self._save, []))
            else:
                self._on_empty()
        elif isinstance(reply, Failure):
            self._answer(self._leader, reply)
        elif stored.number != generation:  # the replica failed between the commit and applying it
            self._answer(self._leader, no_leader(self._store.label))
        else:
            self._enter(Phase.STABLE)
            for entry in stored.members:  # an earlier try may have won
                member = self.members[entry.id]
                member.entry = entry
                if member.in_rebalance:
                    self._answer(member, self._assigned(member))

    def _enter(self, phase: Phase, latecomers: Callable[[], list[str]] | None = None) -> None:
        self.phase, self._storing = phase, False
        self._deadline.cancel()
        if latecomers and self.members:
            max_wait_s = max(member.entry.rebalance_ms for member in self.members.values()) / 1000
            self._deadline = self._clock.call_at(self._clock.now() + max_wait_s, lambda: self.remove(*latecomers()))

    # Members.

    def _joined(self, member: _MemberSession) -> Joined:
        members = self.views() if member is self._leader else []
        return Joined(self.generation, self.protocol, self._leader.entry.id, members)

    def _assigned(self, member: _MemberSession) -> Assigned:
        share, stored = member.entry.share, self._store.state.group(self.name)
        assert share is not None
        held, epochs = share.partitions or (), self._store.state.epochs
        lineages = [Lineage(it, epochs.get(it, 0), stored.resets.get(it, 0)) for it in held]
        positions = [stored.positions[it] for it in held if it in stored.positions]
        return Assigned(share, positions, lineages)

    def _hold(self, member: _MemberSession, respond: Respond) -> Abandon:
        def abandon() -> None:
            if member.waiting is respond:
                self._release(member)

        self._answer(member, self._rebalancing)  # an older request, whose sender has given it up
        member.waiting = respond
        member.alarm.cancel()
        return abandon

    def _answer(self, member: _MemberSession, reply: Reply) -> None:
        if respond := member.waiting:
            self._release(member)
            respond(reply)

    def _release(self, member: _MemberSession) -> None:
        member.waiting = None
        if member.held_heartbeat:
            member.held_heartbeat.cancel()
            member.held_heartbeat = None
        else:
            self._renew(member)

    def _renew(self, member: _MemberSession) -> None:
        member.alarm.cancel()
        if not member.in_rebalance:
            expiry_s = self._clock.now() + member.entry.session_ms / 1000
            member.alarm = self._clock.call_at(expiry_s, partial(self.remove, member.entry.id))


def _overlap(shares: list[Share]) -> bool:
    partitions = [partition for share in shares for partition in share.partitions or ()]
    return len(set(partitions)) < len(partitions)


def _common_protocols(each_offers: list[list[Offer]]) -> list[str]:
    """In the first one's order of preference."""
    first, *others = ([offer.protocol for offer in offers] for offers in each_offers)
    return [protocol for protocol in first if all(protocol in other for other in others)]
