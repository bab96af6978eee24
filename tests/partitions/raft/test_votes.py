"""The fine points of asking for votes and of giving them."""

import pytest

from quorumlog.partitions.raft.entries import Configuration, ConfigurationEntry
from quorumlog.partitions.raft.messages import AppendEntries, RequestVote, StaleTerm, VoteReply

from .harness import Group, entries, members
from .test_election import a_in_role


def test_vote_is_remembered_across_a_restart_when_the_log_ends_in_its_term():
    a, b, c = group = Group("ABC", only="B")
    b.answer(a, RequestVote(1, 1, 0))
    b.answer(a, AppendEntries(1, 1, 0, entries(2, [1]), 1))
    group.restart(b)
    assert b.answer(c, RequestVote(1, 2, 1)) == [VoteReply(1, granted=False)]


@pytest.mark.parametrize("term", [1, 2])
def test_refusal_does_not_use_up_the_vote(term):
    a, b, c = Group("ABC", only="B", logs={"B": [1]})
    assert b.answer(a, RequestVote(term, 1, 0)) == [VoteReply(term, granted=False)]
    assert b.answer(c, RequestVote(term, 2, 1)) == [VoteReply(term, granted=True)]


@pytest.mark.parametrize("term_saved_first", [False, True])
def test_refusal_that_waits_for_the_disk_is_sent_once_though_a_vote_follows_it(term_saved_first):
    a, b, c = group = Group("ABC", only="B", logs={"B": [1]})
    b.disk.votes.held = not term_saved_first
    b.answer(a, RequestVote(2, 1, 0))
    b.answer(c, RequestVote(2, 2, 1))
    b.disk.votes.held = False
    group.settle()
    assert [reply.granted for reply in group.sent()] == [False, True]


def test_replica_that_stops_while_saving_its_vote_never_sends_it():
    a, b, _ = group = Group("ABC", only="B")
    b.disk.votes.held = True
    b.answer(a, RequestVote(1, 1, 0))
    b.do(b.raft.stop)
    b.finish_vote()
    assert group.sent() == []


def test_pre_vote_for_a_term_that_has_begun_is_refused():
    a, b, _ = Group("ABC", only="B", terms={"B": 2})
    assert b.answer(a, RequestVote(2, 1, 0, pre_vote=True)) == [VoteReply(2, granted=False, pre_vote=True)]


def test_grant_of_a_real_vote_in_a_later_term_is_news_of_that_term():
    a, b, _ = Group("ABC", only="A")
    a.answer(b, VoteReply(5, granted=True))
    assert a.term == 5


def test_only_voter_leads_at_once_whatever_the_priorities():
    a, _ = group = Group("A", learners="B", priorities="BA")
    group.settle()
    assert a.leading


def test_learner_does_not_campaign_while_a_change_of_other_members_is_under_way():
    a, b, x = group = Group("AB", learners="X", only="X")
    change = ConfigurationEntry(2, 1, Configuration(members(a), learners=members(b, x)))
    x.answer(a, AppendEntries(1, 1, 0, [change], 1))
    group.run(5)
    assert group.sent(RequestVote) == []


def test_candidate_asks_the_voters_in_reach_at_doubling_intervals_until_it_gives_up():
    a, b, c, x = group = Group("ABC", learners="X", only="A", priorities="A")
    a.do(a.raft.peer_lost, c.broker, 0)
    round_, asked_at_s = a.raft.role, []
    while a.raft.role is round_:
        group.forget_sent()
        group.run_until(lambda: group.sent(to=b))
        assert group.sent(to=c) == group.sent(to=x) == []
        asked_at_s.append(group.now_s)
    assert asked_at_s[:4] == pytest.approx([0.01, 0.03, 0.07, 0.15])
    assert 1 <= asked_at_s[-1] < 2


def test_candidate_with_nobody_in_reach_sleeps_until_it_gives_up():
    a, b = group = Group("AB", only="A", priorities="A")
    a.do(a.raft.peer_lost, b.broker, 0)
    group.run(0.02)
    assert a.raft.deadline_s >= 1


def test_candidate_whose_vote_is_slow_to_save_asks_once_when_it_is():
    a, b, _ = group = Group("ABC", only="A", priorities="A")
    a.disk.votes.held = True
    a.answer(b, VoteReply(1, granted=True, pre_vote=True))
    group.forget_sent()
    group.run(0.5)
    a.finish_vote()
    assert len(group.sent(to=b)) == 1


def test_replica_that_begins_to_stop_as_it_wins_the_pre_vote_raises_no_term():
    a, b, _ = Group("ABC", only="A", priorities="A")
    a.do(lambda: (a.raft.begin_shutdown(), a.raft.receive(b.member, VoteReply(1, granted=True, pre_vote=True))))
    assert (a.role, a.term) == ("follower", 0)


def test_candidate_stays_in_the_race_when_it_grants_a_better_rivals_pre_vote():
    a, b, _ = a_in_role("candidate")
    a.do(a.raft.set_priorities, (b.broker,))
    assert a.answer(b, RequestVote(4, 1, 0, pre_vote=True))[0].granted
    assert a.role == "candidate"


def test_pre_candidate_gives_way_to_any_rival_that_it_votes_for():
    a, b, c = group = Group("ABC", only="A", priorities="A")
    a.answer(c, StaleTerm(1))
    group.run_until(lambda: a.role == "pre-candidate")
    assert a.answer(b, RequestVote(1, 1, 0))[0].granted
    assert a.role == "follower"
