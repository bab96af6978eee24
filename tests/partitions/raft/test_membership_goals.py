"""A leader that is given the wanted voters takes the steps itself."""

import math

import pytest
from msgspec.structs import replace

from quorumlog.partitions.raft.effects import RestoreSnapshot, Send
from quorumlog.partitions.raft.entries import Configuration
from quorumlog.partitions.raft.membership import MembershipGoal, next_step, why_unsafe
from quorumlog.partitions.raft.messages import AppendAccepted, AppendEntries

from .harness import Group, members
from .test_membership import configurations


def test_replica_that_knows_no_configuration_starts_and_waits():
    _, b = group = Group("A", joiners="B", only="B", priorities="BA")
    group.run(5)
    assert (b.role, b.raft.deadline_s, group.sent()) == ("follower", math.inf, [])


def test_newcomer_learns_then_votes_jointly_then_replaces(quiescence):
    a, b, c, d = group = Group("ABC", joiners="D", quiescence=quiescence)
    group.elect(a)
    a.aim_for(MembershipGoal(members(a, b, d), version=1))
    group.run(1)
    assert configurations(a) == [
        Configuration(members(a, b, c), learners=members(d), version=1),
        Configuration(members(a, b, d), outgoing=members(a, b, c), version=1),
        Configuration(members(a, b, d), version=1),
    ]
    assert d.emitted(RestoreSnapshot) and d.applied == a.applied
    assert a.leading.goal is None


def test_learner_is_promoted_only_once_it_has_caught_up(quiescence):
    a, b, c, d = group = Group("ABC", joiners="D", quiescence=quiescence)
    group.elect(a)
    with group.intercept(AppendEntries, to=d, where=lambda sent: sent.message.entries):
        a.aim_for(MembershipGoal(members(a, b, c, d), version=1))
        group.run(3)
    assert a.configuration.learners == members(d)
    group.run(1)
    assert a.configuration == Configuration(members(a, b, c, d), version=1)


def test_newcomer_that_opens_late_is_still_brought_in(quiescence):
    a, b = group = Group("A", joiners="B", only="A", quiescence=quiescence)
    group.elect(a)
    a.aim_for(MembershipGoal(members(a, b), version=1))
    group.run(5)
    b.open()
    group.run(1)
    assert b.configuration == Configuration(members(a, b), version=1)


def test_goal_of_a_lower_version_changes_nothing():
    a, b, c = group = Group("ABC")
    group.elect(a)
    a.aim_for(MembershipGoal(members(a, b), version=2))
    group.run(1)
    a.aim_for(MembershipGoal(members(a, b, c), version=1))
    group.run(1)
    assert a.configuration == Configuration(members(a, b), version=2)


def test_newer_goal_drops_a_learner_that_never_came():
    a, b, c, d = group = Group("ABC", joiners="D", only="ABC")
    group.elect(a)
    a.aim_for(MembershipGoal(members(a, b, d), version=1))
    group.run(1)
    a.aim_for(MembershipGoal(members(a, b, c), version=2))
    group.run(1)
    assert a.configuration == Configuration(members(a, b, c), version=2)


def test_joint_step_waits_until_its_new_half_could_commit(quiescence):
    a, b, _ = group = Group("ABC", quiescence=quiescence)
    group.elect(a)
    group.crash(b)
    group.run(2)
    a.aim_for(MembershipGoal(members(a, b), version=1))
    group.run(3)
    assert not a.configuration.joint and len(a.configuration.voters) == 3
    group.restart(b)
    group.run(1)
    assert a.configuration == Configuration(members(a, b), version=1)


def test_group_moves_to_wholly_new_replicas(quiescence):
    a, _, _, d, e, f = group = Group("ABC", joiners="DEF", quiescence=quiescence)
    group.elect(a)
    a.propose(b"kept")
    a.aim_for(MembershipGoal(members(d, e, f), version=1))
    group.run(5)
    assert group.leader in (d, e, f)
    assert [replica.applied[1].batches for replica in (d, e, f)] == [[b"kept"]] * 3


def test_learner_that_the_goal_names_follows_and_never_votes(quiescence):
    a, b, c, d = group = Group("ABC", joiners="D", quiescence=quiescence)
    group.elect(a)
    a.aim_for(MembershipGoal(members(a, b), version=1, learners=members(c, d)))
    group.run(2)
    assert c.configuration == d.configuration == Configuration(members(a, b), learners=members(c, d), version=1)


def test_voter_that_has_just_gone_silent_is_not_made_the_only_one():
    a, b, _ = group = Group("ABC", quiescence=True)
    group.elect(a)
    with group.intercept(to=b):
        a.aim_for(MembershipGoal(members(b), version=1))
        group.run(0.5)
        assert not a.configuration.joint
    group.run(2)
    assert b.configuration == Configuration(members(b), version=1)


@pytest.mark.parametrize(("voters", "leads"), [("AB", True), ("ABC", False)])
def test_word_that_the_others_are_lost_lets_only_one_of_two_lead(voters, leads):
    a, *others = group = Group(voters, only="A")
    group.run(3)
    assert not a.leading
    for other in others:
        a.do(a.raft.member_lost, other.member)
    group.run(3)
    assert bool(a.leading and a.leading.established) == leads


def test_messages_that_wait_for_a_vote_to_be_saved_are_bounded():
    a, b = Group("AB", only="A")
    context = a.raft.context
    context.set_term_and_vote(5, None)
    for index in range(10_000):
        context.send(b.member, AppendAccepted(5, index))
    context.vote_saved(5, None)
    sent = [effect.message.match_index for effect in context.log.effects if isinstance(effect, Send)]
    assert len(sent) < 1000 and sent[-1] == 9999


def test_goal_is_met_only_by_its_own_voters_learners_and_version_and_not_jointly():
    a, b, x = members(*Group("ABX", only=""))
    goal, met = MembershipGoal((a, b), version=1, learners=(x,)), Configuration((b, a), learners=(x,), version=1)
    others = [replace(met, **change) for change in ({"outgoing": (a,)}, {"learners": ()}, {"version": 2})]
    assert [goal.is_met_by(configuration) for configuration in (met, *others)] == [True, False, False, False]
    assert next_step(met, None, bool) is None


def test_demoted_voter_is_taken_back_as_a_learner():
    a, b = members(*Group("AB", only=""))
    goal = MembershipGoal((a,), version=1, learners=(b,))
    assert next_step(Configuration((a,), version=1), goal, bool) == Configuration((a,), learners=(b,), version=1)


def test_joint_configuration_does_not_give_way_to_another():
    a, b, c = members(*Group("ABC", only=""))
    assert why_unsafe(Configuration((a,), outgoing=(b,)), Configuration((a,), outgoing=(c,)))
