"""Handing leadership to a voter that is asked for."""

import pytest

from quorumlog.partitions.raft.effects import RestoreSnapshot
from quorumlog.partitions.raft.entries import Configuration
from quorumlog.partitions.raft.messages import AppendAccepted, RequestVote, TimeoutNow, VoteReply

from .harness import Group, members


@pytest.mark.parametrize("target", ["current", "behind", "needs a snapshot"])
def test_target_is_caught_up_and_then_campaigns_without_a_pre_vote(target, quiescence):
    a, b, c = group = Group("ABC", quiescence=quiescence)
    group.elect(a)
    if target != "current":
        group.isolate(c)
    index = [a.propose() for _ in range(3)][-1]
    group.run(0.25)
    if target == "needs a snapshot":
        a.compact()
    group.heal()
    group.forget_sent()
    order = group.intercept(TimeoutNow)
    assert a.transfer(c) is None
    assert not a.leading.accepts_proposals
    group.run_until(lambda: order.caught, within_s=0.5)
    assert (c.disk.log.last_index, bool(c.emitted(RestoreSnapshot))) == (index, target == "needs a snapshot")
    assert b.has_live_leader and not a.leading.accepts_proposals
    order.release()
    group.settle()
    assert (group.leader, c.term, a.vote, b.vote) == (c, 2, c.member, c.member)
    assert set(group.sent(RequestVote, sender=c)) == {RequestVote(2, index, 1, transfer=True)}


def test_order_waits_until_every_proposal_has_committed():
    a, b, *_ = group = Group("ABCDE")
    group.elect(a)
    slow = group.intercept(AppendAccepted, where=lambda sent: sent.sender is not b)
    a.propose()
    a.transfer(b)
    group.run(0.3)
    assert group.sent(TimeoutNow) == []
    slow.release()
    group.settle()
    assert b.leading


def test_transfer_candidate_with_an_old_log_is_refused():
    a, b, c = group = Group("ABC")
    group.elect(a)
    assert b.answer(c, RequestVote(2, 1, 0, transfer=True)) == [VoteReply(2, granted=False)]


def test_transfer_is_abandoned_one_timeout_after_the_first_request(quiescence):
    a, _, c = group = Group("ABC", quiescence=quiescence)
    group.elect(a)
    group.isolate(c)
    for _ in range(9):
        assert a.transfer(c) is None
        group.run(0.11)
        assert not a.leading.accepts_proposals
    group.run(0.02)
    index = a.propose()
    group.settle()
    assert (a.term, a.commit_index) == (1, index)


def test_transfer_is_abandoned_as_soon_as_the_target_is_lost():
    a, _, c = group = Group("ABC", quiescence=True)
    group.elect(a)
    a.transfer(c)
    group.crash(c)
    assert a.leading.accepts_proposals


def test_transfer_to_itself_a_learner_or_a_stranger_is_refused():
    a, _, _, learner, stranger = group = Group("ABC", learners="D", joiners="E")
    group.elect(a)
    for target in (a, learner, stranger):
        assert "another voter" in a.transfer(target)
        assert a.leading.accepts_proposals
    assert group.sent(TimeoutNow) == []


@pytest.mark.parametrize("demoted", [False, True], ids=["removed", "demoted"])
def test_transfer_is_abandoned_when_the_target_stops_being_a_voter(demoted):
    a, b, c = group = Group("ABC")
    group.elect(a)
    a.propose()
    a.transfer(c)
    assert a.reconfigure(Configuration(members(a, b), learners=members(c) if demoted else ())) is None
    assert a.leading.accepts_proposals
    group.run(3)
    assert (group.leader, group.sent(TimeoutNow)) == (a, [])


@pytest.mark.parametrize("name", ["D", "E"], ids=["learner", "stranger"])
def test_non_voter_that_is_told_to_stand_does_not(name):
    group = Group("ABC", learners="D", joiners="E", only=name)
    [replica] = group.running
    replica.answer(group.replicas[0], TimeoutNow(1))
    assert (replica.role, replica.term, group.sent(RequestVote)) == ("follower", 1, [])


def test_order_from_an_earlier_term_is_not_obeyed():
    a, b, _ = group = Group("ABC", only="B", terms={"B": 2})
    b.answer(a, TimeoutNow(1))
    assert (b.role, b.term, group.sent(RequestVote)) == ("follower", 2, [])
