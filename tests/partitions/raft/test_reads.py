"""Linearizable reads, at the leader and through a follower."""

import pytest

from quorumlog.partitions.raft.effects import ReadReady
from quorumlog.partitions.raft.messages import (
    AppendAccepted,
    AppendEntries,
    Heartbeat,
    HeartbeatReply,
    ReadIndexReply,
    ReadIndexRequest,
)

from .harness import Group
from .harness.solo import a_leads, hear_from


@pytest.mark.parametrize("reader", ["leader", "follower"])
def test_read_at_a_new_leader_waits_for_its_first_commit(reader, quiescence):
    a, b, _ = group = Group("ABC", logs=dict.fromkeys("ABC", (1, 1)), quiescence=quiescence)
    slow = group.intercept(AppendAccepted)
    group.elect(a)
    read = (a if reader == "leader" else b).read()
    group.run(0.3)
    assert (read.outcome, a.commit_index, group.sent(ReadIndexReply)) == ("waiting", 1, [])
    slow.release()
    group.settle()
    assert (read.outcome, read.applied_index) == ("ready", 4)


def test_read_at_a_restarted_lone_voter_waits_for_its_first_commit():
    [a] = group = Group("A")
    group.elect(a)
    index = a.propose()
    group.settle()
    a.disk.commit_index = 1  # the saved commit index may trail the truth
    group.restart(a)
    a.disk.writes.held = True
    group.run_until(lambda: a.leading)
    read = a.read()
    group.run(1)
    assert read.outcome == "waiting"
    a.finish_write()
    assert (read.outcome, read.applied_index) == ("ready", index + 1)


def test_deposed_leader_never_answers_and_fails_the_read_on_stepping_down(quiescence):
    a, b, _, x, y = group = Group("ABC", learners="XY", priorities="AB", quiescence=quiescence)
    group.elect(a)
    group.isolate(a, x, y)
    group.report_dead(a, to=group.replicas[1:3])
    group.run_until(lambda: b.leading)
    index = b.propose()
    group.run_until(lambda: b.commit_index == index)
    assert a.leading
    group.forget_sent()
    read = a.read()
    group.settle()
    assert (len(group.sent(HeartbeatReply, to=a)), read.outcome) == (2, "waiting")
    group.run_until(lambda: read.outcome != "waiting", within_s=2)
    assert (read.outcome, a.role) == ("failed", "follower")


def test_replies_to_earlier_heartbeats_do_not_confirm_a_read():
    a, *_ = group = Group("ABC")
    group.elect(a)
    with group.intercept(HeartbeatReply) as old:
        first = a.read()
        group.settle()
    second = a.read()
    group.replay(old.caught * 2)
    assert (first.outcome, second.outcome) == ("ready", "waiting")
    group.settle()
    assert second.outcome == "ready"


def test_read_retried_under_its_identifier_needs_a_round_of_its_own():
    a, b, _ = group = Group("ABC")
    group.elect(a)
    with group.intercept(HeartbeatReply) as old:
        a.receive(b, ReadIndexRequest(1, nonce=7))
        group.settle()
    group.replay(old.caught)
    a.receive(b, ReadIndexRequest(1, nonce=7))
    group.replay(old.caught)
    assert len(group.sent(ReadIndexReply)) == 1
    group.settle()
    assert len(group.sent(ReadIndexReply)) == 2


def test_one_round_confirms_every_read_before_it():
    a, *_ = group = Group("ABC")
    group.elect(a)
    with group.intercept(HeartbeatReply) as replies:
        reads = [a.read() for _ in range(3)]
        group.settle()
    group.replay(replies.caught[-1:])
    assert [read.outcome for read in reads] == ["ready"] * 3


def test_reads_that_arrive_together_share_one_round(quiescence):
    a, *_ = group = Group("ABC", quiescence=quiescence)
    group.elect(a)
    group.forget_sent()
    a.do(lambda: [a.raft.read(a.new_read_id()) for _ in range(50)])
    group.settle()
    assert (len(a.emitted(ReadReady)), len(group.sent(Heartbeat))) == (50, 2)


def test_read_is_not_put_off_by_a_heartbeat_to_one_follower():
    a, _, c = group = Group("ABC", quiescence=True)
    group.elect(a)
    group.intercept(sender=c)
    a.do(lambda: (a.raft.read(a.new_read_id()), a.raft.peer_returned(c.broker)))
    group.settle()
    assert a.emitted(ReadReady)


def test_leader_applies_what_has_committed_before_it_releases_a_read():
    a, b, _ = group = Group("ABC")
    group.elect(a)
    with group.intercept(to=a) as replies:
        index, read = a.propose(), a.read()
        group.settle()
    last_first = [sent.message for sent in reversed(replies.caught) if sent.sender is b]
    a.do(lambda: [a.raft.receive(b.member, message) for message in last_first])
    assert (read.outcome, read.applied_index) == ("ready", index)


@pytest.mark.parametrize("reader", ["C", "X"], ids=["voter", "learner"])
def test_follower_read_waits_until_the_index_is_applied(reader, quiescence):
    a, *_ = group = Group("ABC", learners="X", quiescence=quiescence)
    group.elect(a)
    [follower] = [replica for replica in group if replica.name == reader]
    slow = group.intercept(AppendEntries, to=follower)
    index = a.propose()
    group.settle()
    read = follower.read()
    group.run(0.3)
    assert ([reply.index for reply in group.sent(ReadIndexReply)], read.outcome) == ([index], "waiting")
    slow.release()
    group.settle()
    assert (read.outcome, read.applied_index) == ("ready", index)


def test_follower_read_sees_a_commit_that_was_not_yet_announced(quiescence):
    a, b, _ = group = Group("ABC", quiescence=quiescence)
    group.elect(a)
    index = a.propose()
    group.settle()
    assert b.commit_index < index
    read = b.read()
    group.settle()
    assert (read.outcome, read.applied_index) == ("ready", index)


def test_follower_of_a_deposed_leader_gets_no_read_index(quiescence):
    a, b, *_ = group = Group("ABCDE", quiescence=quiescence)
    group.elect(a)
    group.isolate(a, b)
    read = b.read()
    group.run(2)
    assert (read.outcome, group.sent(ReadIndexReply)) == ("failed", [])


@pytest.mark.parametrize("restart", [False, True])
def test_late_index_does_not_answer_a_later_follower_read(restart):
    a, b, _ = group = Group("ABC")
    group.elect(a)
    held = group.intercept(ReadIndexReply)
    b.read()
    group.settle()
    if restart:
        group.restart(b)
        group.run(0.25)
    later = b.read()
    group.replay(held.caught)
    assert later.outcome == "waiting"


def test_follower_read_fails_if_the_leader_does_not_answer(quiescence):
    a, b, _ = group = Group("ABC", quiescence=quiescence)
    group.elect(a)
    group.intercept(ReadIndexRequest)
    read = b.read()
    group.run(1.01)
    assert (read.outcome, b.leader) == ("failed", a)


def test_follower_read_fails_when_the_term_changes():
    a, b, c = group = Group("ABC")
    group.elect(a)
    read = b.read()
    b.receive(c, Heartbeat(2, 0, 1, 0.0))
    assert read.outcome == "failed"


def test_read_fails_at_once_with_no_leader_to_ask():
    a, b, _ = group = Group("ABC", quiescence=True)
    assert b.read().outcome == "failed"
    group.elect(a)
    group.isolate(b)
    assert (b.role, b.read().outcome) == ("follower", "failed")
    group.run(3)
    assert (b.role, b.read().outcome) == ("pre-candidate", "failed")


def test_read_index_for_a_follower_leaves_out_what_has_not_committed():
    a, b, _ = group = a_leads()
    a.propose()
    a.answer(b, ReadIndexRequest(1, nonce=7))
    hear_from(a, b)
    assert group.sent(ReadIndexReply) == [ReadIndexReply(1, nonce=7, index=2)]


def test_read_at_a_leader_whose_first_entry_never_commits_fails_after_five_timeouts():
    a, b, _ = a_leads(accepted_by="")
    read = a.read()
    for at_s, outcome in [(4.5, "waiting"), (5, "failed")]:
        hear_from(a, b, at_s=at_s)
        assert read.outcome == outcome
