"""What a follower, B, does by itself: its election timer, its memory, and the end of its quiescence."""

import pytest

from quorumlog.partitions.raft.messages import (
    AppendAccepted,
    AppendEntries,
    Heartbeat,
    ReadIndexReply,
    ReadIndexRequest,
    RequestVote,
    StaleTerm,
    Unquiesce,
    VoteReply,
)

from .harness import Group, entries


def b_follows_a(voters="ABC", *, quiesce=False, **options):
    a, b, *_ = group = Group(voters, only="B", quiescence=quiesce, **options)
    b.answer(a, Heartbeat(1, 0, 1, 0, quiesce))
    group.forget_sent()
    return group


@pytest.mark.parametrize("pre_vote", [False, True])
def test_vote_puts_off_the_voters_own_campaign_and_a_pre_vote_does_not(pre_vote):
    _, b, c = group = Group("ABC", only="B", terms={"B": 1})
    deadline_s, group.now_s = b.raft.deadline_s, 0.5
    assert b.answer(c, RequestVote(1 + pre_vote, 1, 0, pre_vote))[0].granted
    assert b.raft.deadline_s == pytest.approx(deadline_s + (0 if pre_vote else 0.5))


def test_follower_keeps_no_committed_entry_in_memory_once_it_is_written():
    a, b, _ = b_follows_a()
    b.answer(a, AppendEntries(1, 1, 0, entries(2, [1, 1]), commit_index=2))
    assert b.raft.log.cached == entries(3, [1])


def test_follower_remembers_a_commit_index_that_came_before_its_entries():
    a, b, _ = b_follows_a()
    b.answer(a, ReadIndexReply(1, nonce=0, index=3))
    b.answer(a, AppendEntries(1, 1, 0, entries(2, [1, 1]), commit_index=1))
    assert b.commit_index == 3


def test_follower_read_is_not_served_from_entries_that_the_leader_has_not_matched():
    a, b, _ = group = b_follows_a(logs={"B": [1, 1]})
    read = b.read()
    b.answer(a, ReadIndexReply(1, group.sent(ReadIndexRequest)[0].nonce, index=3))
    assert read.outcome == "waiting"


def test_follower_of_a_dead_leader_fails_its_reads_and_acknowledges_to_nobody():
    a, b, _ = group = b_follows_a(leases=True)
    b.disk.writes.held = True
    b.answer(a, AppendEntries(1, 1, 0, entries(2, [1]), 1))
    read = b.read()
    group.report_dead(a)
    group.forget_sent()
    b.finish_write()
    assert (read.outcome, group.sent(AppendAccepted)) == ("failed", [])


def test_quiesced_follower_campaigns_on_word_of_its_leaders_death_alone():
    a, b, _ = group = b_follows_a(quiesce=True, priorities="ABC")
    group.report_dead(a)
    assert b.role == "pre-candidate"


def test_learner_forgets_a_leader_that_has_gone_silent():
    _, b, _ = group = b_follows_a("AC", learners="B")
    group.run(2)
    assert b.read().outcome == "failed"


def test_only_the_leader_can_end_a_followers_quiescence():
    a, b, c = b_follows_a(quiesce=True)
    b.answer(c, Unquiesce(1))
    assert (b.leader, b.has_live_leader) == (a, True)


@pytest.mark.parametrize(("quiesce", "heard_at_s", "live_until_s"), [(True, 0.5, 1.5), (True, -9, 1), (False, 0.5, 1)])
def test_word_from_a_broker_counts_for_its_leader_only_during_quiescence(quiesce, heard_at_s, live_until_s):
    a, b, _ = group = b_follows_a(quiesce=quiesce)
    group.now_s = 0.5
    b.do(b.raft.peer_lost, a.broker, heard_at_s)
    for group.now_s, live in [(live_until_s - 0.01, True), (live_until_s, False)]:
        assert b.has_live_leader == live


def test_later_term_ends_the_loyalty_to_a_leader_and_only_quiescence_is_called_off():
    _, b, c = group = b_follows_a()
    b.answer(c, StaleTerm(2))
    assert (b.has_live_leader, group.sent()) == (False, [])


@pytest.mark.parametrize("quiesce", [False, True])
def test_follower_that_declined_to_lead_wakes_a_sleeping_leader_once_it_can(quiesce):
    a, b, _ = group = b_follows_a(quiesce=quiesce)
    b.do(b.raft.set_impaired, True)
    assert [reply.willing for reply in b.answer(a, Heartbeat(1, 0, 2, 0, quiesce))] == [False]
    assert group.sent(Unquiesce) == []
    b.do(b.raft.set_impaired, False)
    assert len(group.sent(Unquiesce)) == quiesce


def test_end_of_quiescence_drops_no_message_that_is_held_for_another_peer():
    a, b, c = group = Group("ABC", only="B", quiescence=True)
    b.disk.votes.held = True
    b.do(b.raft.set_impaired, True)
    b.answer(a, Heartbeat(1, 0, 1, 0, quiesce=True))
    b.answer(c, RequestVote(1, 1, 0))
    b.do(b.raft.set_impaired, False)
    b.finish_vote()
    assert group.sent() == [Unquiesce(1), VoteReply(1, granted=False)]


def test_replica_whose_write_has_hung_for_five_timeouts_says_so_and_does_not_campaign():
    a, b, _ = group = b_follows_a()
    b.disk.writes.held = True
    b.answer(a, AppendEntries(1, 1, 0, entries(2, [1]), 1))
    for group.now_s, stalled in [(4.5, False), (5, True)]:
        assert [reply.disk_stalled for reply in b.answer(a, Heartbeat(1, 0, 1, 0))] == [stalled]
    group.run(5)
    assert group.sent(RequestVote) == []


def test_quiesced_follower_waits_out_the_lease_of_a_leader_that_steps_down():
    a, b, _ = group = b_follows_a(quiesce=True, leases=True)
    group.run(9)
    b.answer(a, Unquiesce(1))
    assert (b.role, b.has_live_leader) == ("follower", True)
