"""A dead leader's followers campaign moments apart. A busy broker or a slow disk must not split their vote."""

import pytest

from quorumlog.partitions.raft.messages import RequestVote, VoteReply

from .harness import Group


def bereaved(voters):
    """A led and has died. Nobody has been told that it is dead."""
    group = Group(voters, priorities=voters, quiescence=True)
    group.run(0.5)
    group.crash(group.leader)
    return group


def receive_in_one_step(replica, envelopes):
    """As a busy broker does, with no effects taken in between."""
    replica.do(lambda: [replica.raft.receive(it.sender.member, it.message) for it in envelopes])


def test_replica_whose_pre_vote_is_won_refuses_a_rival_in_the_same_step():
    _, b, c = group = Group("ABC", only="BC", priorities="ABC")
    with group.intercept(to=b) as inbox:
        group.run_until(lambda: c.role == "pre-candidate")
        group.settle()
    grant, request = inbox.caught[0], inbox.caught[-1]
    assert (grant.message, request.message.pre_vote) == (VoteReply(1, granted=True, pre_vote=True), True)
    b.disk.votes.held = True
    receive_in_one_step(b, [grant, request])
    group.settle()
    b.disk.votes.held = False
    group.settle()
    assert (group.leader, b.term, c.vote) == (b, 1, b.member)


@pytest.mark.parametrize("voters", ["ABC", "ABCDE"])
def test_follower_that_has_backed_a_successor_does_not_campaign_while_that_one_is_slow(voters):
    a, b, *others = group = bereaved(voters)
    group.forget_sent()
    with group.intercept(to=b) as inbox:
        group.report_dead(a)
        group.run(0.2)
    receive_in_one_step(b, inbox.caught)
    group.settle()
    assert (group.leader, b.term) == (b, 2)
    assert not any(group.sent(RequestVote, sender=other) for other in others)


def test_successor_that_asks_and_never_hears_delays_the_next_only_once():
    a, b, *_ = group = bereaved("ABCDE")
    with group.intercept(to=b):
        group.report_dead(a)
        group.run_until(lambda: group.leader, within_s=2)


def test_equals_that_campaign_at_once_do_not_both_go_on():
    _, b, c = group = Group("ABC", only="BC")
    with group.intercept(RequestVote) as requests:
        group.run_until(lambda: b.role == c.role == "pre-candidate")
        group.settle()
    group.replay(requests.caught)
    group.settle()
    assert (group.leader, b.term) == (b, 1)
