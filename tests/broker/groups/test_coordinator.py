"""The coordinator's rules, as scripts of who sends what, in virtual time."""

import functools
import inspect

import pytest
import trio
import trio.testing

from quorumlog.broker.groups.state import Commit
from quorumlog.protocol.groups import Lineage, Offer, Phase, SavedPosition, Share
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.limits import MAX_GROUP_DATA_BYTES, MAX_GROUP_MEMBERS, MAX_GROUP_POSITIONS
from quorumlog.protocol.replies import Assigned, Code, Done, Failure
from quorumlog.protocol.requests import (
    CommitPositions,
    DeleteGroup,
    DescribeGroup,
    GroupHeartbeat,
    JoinGroup,
    LeaveGroup,
    ListGroups,
    SyncGroup,
)

from .rig import COMMIT_S, Rig

TOPIC = "1" * 32
P0, P1 = PartitionId(TOPIC, 0), PartitionId(TOPIC, 1)
SESSION_S, REBALANCE_S = 10, 30


class Call:
    """`reply` is None while the request stands, and a failure is just its code."""

    def __init__(self, rig, request):
        self.reply = None
        self.abandon = rig.handle(request, self._respond)

    def _respond(self, reply):
        assert self.reply is None, "a request was answered twice"
        self.reply = reply.code if isinstance(reply, Failure) else reply


class Script(Rig):
    def join(self, member, generation=0, kind="k", offers=(("p", b""),)):
        offers = [Offer(*offer) for offer in offers]
        return Call(self, JoinGroup("g", member, generation, kind, offers, SESSION_S * 1000, REBALANCE_S * 1000))

    def sync(self, member, generation, **shares):
        return Call(self, SyncGroup("g", member, generation, [Share(*share) for share in shares.items()]))

    def beat(self, member, generation, wait_ms=0):
        return Call(self, GroupHeartbeat("g", member, generation, wait_ms))

    async def ask(self, request):
        call = Call(self, request)
        await committed()
        return call.reply

    async def commit(self, member, generation, partition, position, rewind=False):
        return await self.ask(CommitPositions("g", member, generation, [SavedPosition(partition, position)], rewind))

    def view(self):
        return next(iter(Call(self, DescribeGroup("g")).reply.groups), None)

    def members(self):
        return [member.id for member in self.view().members]

    def positions(self):
        return {it.partition: it.position for it in self.view().positions}

    async def pair(self):
        """Generation 2 is stable, with P0 at a and P1 at b."""
        self.join("a")
        self.join("b")
        self.join("a", 1)
        self.sync("a", 2, a=[P0], b=[P1])
        self.sync("b", 2)
        await committed()
        assert self.view().phase is Phase.STABLE


async def committed():
    await trio.sleep(2 * COMMIT_S)


def scripted(test):
    async def main(parameters):
        group = Script()
        async with trio.open_nursery() as tasks:
            tasks.start_soon(group.clock.run)
            await test(group, **parameters)
            tasks.cancel_scope.cancel()

    @functools.wraps(test)
    def run(**parameters):
        trio.run(main, parameters, clock=trio.testing.MockClock(autojump_threshold=0))

    run.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
    return run


@scripted
async def test_join_waits_for_every_member_and_only_the_leader_learns_them(group):
    await group.pair()
    held = group.beat("a", 2, wait_ms=4000)
    c = group.join("c", offers=[("p", b"mine")])
    assert held.reply is group.beat("b", 2).reply is Code.REBALANCING
    b = group.join("b", 2)
    assert b.reply is c.reply is None
    a = group.join("a", 2)
    assert {(it.reply.generation, it.reply.leader) for it in (a, b, c)} == {(3, "a")}
    assert b.reply.members == c.reply.members == []
    assert [(it.id, it.data, it.share and it.share.partitions) for it in a.reply.members] == [
        ("a", b"", [P0]),
        ("b", b"", [P1]),
        ("c", b"mine", None),
    ]


@scripted
async def test_shares_are_told_only_once_committed_and_with_the_last_owners_position(group):
    await group.pair()
    group.join("a", 2), group.join("b", 2)
    group.store.stalled = True
    last = Call(group, CommitPositions("g", "a", 2, [SavedPosition(P0, 7)]))
    b, a = group.sync("b", 3), group.sync("a", 3, b=[P0, P1])
    late = Call(group, CommitPositions("g", "a", 2, [SavedPosition(P0, 9)]))
    await committed()
    assert a.reply is b.reply is None
    group.store.commit()
    assert (last.reply, late.reply) == (Done(), Code.STALE_GENERATION)
    assert a.reply == Assigned(Share("a", []), [])
    assert b.reply == Assigned(Share("b", [P0, P1]), [SavedPosition(P0, 7)], [Lineage(P0), Lineage(P1)])


@scripted
async def test_repeated_requests_get_the_same_answers_and_start_no_rebalance(group):
    assert group.join("a").reply == group.join("a").reply
    first, second = group.sync("a", 1, a=[P0]), group.sync("a", 1, a=[P0])
    await committed()
    assert first.reply is Code.REBALANCING  # its sender has given it up
    assert second.reply == group.sync("a", 1, a=[P1]).reply == Assigned(Share("a", [P0]), [], [Lineage(P0)])
    assert [await group.commit("a", 1, P0, 3) for _ in range(2)] == [Done(), Done()]
    assert (group.view().phase, group.view().generation) == (Phase.STABLE, 1)
    for request in [LeaveGroup("g", "a")] * 2 + [DeleteGroup("g")] * 2:
        assert await group.ask(request) == Done()
    assert group.view() is None


@scripted
async def test_late_copy_of_an_old_join_is_refused(group):
    await group.pair()
    assert group.join("a", 1, offers=[("p", b"old")]).reply is Code.STALE_GENERATION
    assert group.view().phase is Phase.STABLE
    b = group.join("b", 2)
    assert group.join("a", 1).reply is Code.STALE_GENERATION
    assert b.reply is None


@scripted
async def test_silent_member_expires_and_can_do_nothing_more(group):
    await group.pair()
    await trio.sleep(SESSION_S - 1)
    held = group.beat("a", 2, wait_ms=60_000)
    assert group.members() == ["a", "b"]
    await trio.sleep(2)
    assert group.members() == ["a"] and held.reply is Code.REBALANCING
    for reply in (group.beat("b", 2).reply, group.sync("b", 2).reply, group.join("b", 2).reply):
        assert reply is Code.UNKNOWN_MEMBER
    assert await group.commit("b", 2, P1, 1) is Code.UNKNOWN_MEMBER
    assert group.members() == ["a"]


@scripted
async def test_held_heartbeat_is_answered_in_time_for_the_next(group):
    await group.pair()
    held = group.beat("a", 2, wait_ms=60_000)
    await trio.sleep(SESSION_S / 2 + 0.1)
    assert held.reply == Done()


@scripted
async def test_member_that_beats_but_never_rejoins_is_dropped_at_the_rebalance_timeout(group):
    await group.pair()
    b = group.join("b", 2)
    for _ in range(REBALANCE_S - 1):
        await trio.sleep(1)
        assert group.beat("a", 2).reply is Code.REBALANCING
    assert b.reply is None  # and its wait has outlasted a session
    await trio.sleep(2)
    assert (b.reply.leader, group.members()) == ("b", ["b"])


@scripted
async def test_leader_that_never_shares_out_is_dropped(group):
    await group.pair()
    group.join("a", 2), group.join("b", 2)
    b = group.sync("b", 3)
    for _ in range(REBALANCE_S + 1):
        group.beat("a", 3)
        await trio.sleep(1)
    assert b.reply is Code.REBALANCING and group.members() == ["b"]


@scripted
async def test_abandoned_join_does_not_count_and_its_member_expires(group):
    await group.pair()
    group.join("c").abandon()
    a, _ = group.join("a", 2), group.join("b", 2)
    assert a.reply is None
    await trio.sleep(SESSION_S + 1)
    assert [member.id for member in a.reply.members] == ["a", "b"]


@scripted
async def test_commit_needs_the_partition_and_the_generation_and_never_goes_back(group):
    await group.pair()
    assert await group.commit("a", 2, P1, 5) is Code.STALE_GENERATION
    assert await group.commit("a", 1, P0, 5) is Code.STALE_GENERATION
    assert group.positions() == {}
    assert await group.commit("a", 2, P0, 5) == await group.commit("a", 2, P0, 4) == Done()
    assert group.positions() == {P0: 5}


@scripted
async def test_log_itself_refuses_a_commit_that_a_coordinator_let_through(group):
    await group.pair()
    for member, code in [("gone", Code.UNKNOWN_MEMBER), ("", Code.GROUP_NOT_EMPTY)]:
        assert group.store.state.execute(Commit("g", member, 2, [SavedPosition(P0, 1)], True)).code is code
    assert group.positions() == {}


@scripted
async def test_reset_and_delete_wait_for_the_last_member_to_go(group):
    async def refused():
        return (await group.commit("", 0, P0, 1, True), await group.ask(DeleteGroup("g"))) == (
            Code.GROUP_NOT_EMPTY,
        ) * 2

    group.join("a")
    assert await refused()  # though nothing of it is in the log yet
    group.sync("a", 1, a=[P0])
    await group.commit("a", 1, P0, 5)
    assert await refused()
    Call(group, LeaveGroup("g", "a"))
    assert await group.commit("", 0, P0, 1, True) == Done()
    await trio.sleep(10**7)
    assert (group.view().phase, group.positions()) == (Phase.EMPTY, {P0: 1})
    assert await group.ask(DeleteGroup("g")) == Done()
    assert (await group.ask(ListGroups())).groups == []


@scripted
async def test_new_coordinator_goes_on_from_the_last_finished_generation(group):
    await group.pair()
    await group.commit("a", 2, P0, 5)
    c = group.join("c")
    await trio.sleep(SESSION_S - 1)
    group.store.depose()
    assert c.reply is group.beat("a", 2).reply is Code.NOT_LEADER
    group.store.elect()
    await trio.sleep(SESSION_S - 1)
    assert group.beat("a", 2).reply == Done()
    assert (group.members(), group.positions()) == (["a", "b"], {P0: 5})
    await trio.sleep(2)
    assert group.members() == ["a"]


@pytest.mark.parametrize("first_won", [False, True])
@scripted
async def test_sync_after_an_interrupted_one_tells_what_the_log_has(group, first_won):
    group.join("a")
    first = group.sync("a", 1, a=[P0])
    group.store.interrupt(committed=first_won)
    second = group.sync("a", 1, a=[P1])
    await committed()
    assert first.reply is Code.INTERRUPTED
    assert second.reply.share.partitions == [P0 if first_won else P1]


@scripted
async def test_emptiness_is_saved_again_after_a_failure(group):
    await group.pair()
    Call(group, LeaveGroup("g", "a")), Call(group, LeaveGroup("g", "b"))
    group.store.interrupt(committed=False)
    await trio.sleep(2)
    group.store.elect()
    assert group.members() == []


@scripted
async def test_partition_cannot_be_given_out_twice(group):
    await group.pair()
    group.join("a", 2), group.join("b", 2)
    assert group.sync("a", 3, a=[P0], b=[P0, P1]).reply is Code.REJECTED


@scripted
async def test_members_must_be_of_one_kind_and_have_a_protocol_in_common(group):
    group.join("a", offers=[("x", b""), ("y", b"")])
    assert group.join("b", kind="other", offers=[("x", b"")]).reply is Code.INCONSISTENT_GROUP
    assert group.join("b", offers=[("z", b"")]).reply is Code.INCONSISTENT_GROUP
    group.join("b", offers=[("z", b""), ("y", b"")])
    assert group.join("a", 1, offers=[("x", b""), ("y", b"")]).reply.protocol == "y"


@scripted
async def test_positions_of_a_deleted_topic_are_forgotten_for_good(group):
    await group.pair()
    await group.commit("a", 2, P0, 5)
    group.delete_topic(TOPIC)
    await group.commit("a", 2, P0, 6)
    assert group.store.state.group("g").positions == {}


@scripted
async def test_limits_are_refused(group):
    assert await group.ask(DescribeGroup("two\nlines")) is Code.REJECTED
    assert group.join("a", offers=[("p", bytes(MAX_GROUP_DATA_BYTES))]).reply is Code.REJECTED
    too_many = [SavedPosition(PartitionId(TOPIC, n), 0) for n in range(MAX_GROUP_POSITIONS + 1)]
    assert await group.ask(CommitPositions("g", "", 0, too_many)) is Code.REJECTED
    assert group.view() is None
    joins = [group.join(str(n)) for n in range(MAX_GROUP_MEMBERS + 1)]
    assert [it.reply for it in joins[-2:]] == [None, Code.REJECTED]
