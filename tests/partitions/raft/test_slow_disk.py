"""Writes finish some time after they are asked for, and nothing may be promised before they do."""

import pytest

from quorumlog.partitions.raft.effects import LoadEntries, LoadSnapshot
from quorumlog.partitions.raft.messages import AppendAccepted, AppendEntries, Heartbeat, RequestVote, VoteReply

from .harness import Group, entries
from .test_election import a_in_role
from .test_snapshots import whole_snapshot


def acknowledged(group, **filters):
    """The highest index that has been acknowledged in each term."""
    return {reply.term: reply.match_index for reply in group.sent(AppendAccepted, **filters)}


def test_grant_and_its_duplicate_wait_for_the_vote_to_be_saved():
    a, b, _ = group = Group("ABC", only="B")
    b.disk.votes.held = True
    assert b.answer(a, RequestVote(1, 1, 0)) == b.answer(a, RequestVote(1, 1, 0)) == []
    b.finish_vote()
    assert set(group.sent()) == {VoteReply(1, granted=True)}


def test_saving_the_term_does_not_release_a_vote_cast_later_in_it():
    a, b, _ = group = Group("ABC", only="B")
    b.disk.votes.held = True
    b.answer(a, VoteReply(1, granted=False))
    b.answer(a, RequestVote(1, 1, 0))
    b.finish_vote()
    assert group.sent() == []
    b.finish_vote()
    assert group.sent() == [VoteReply(1, granted=True)]


def test_append_its_duplicate_and_a_probe_are_acknowledged_only_once_written():
    a, b, _ = group = Group("ABC", only="B")
    b.disk.writes.held = True
    append = AppendEntries(1, 1, 0, entries(2, [1, 1]), 1)
    for message in (append, append, AppendEntries(1, 3, 1, [], 1)):
        b.answer(a, message)
    assert acknowledged(group) == {1: 1}
    b.finish_write()
    assert acknowledged(group) == {1: 3}


def test_acknowledgement_waits_for_its_term_to_be_saved():
    a, b, _ = group = Group("ABC", only="B")
    b.disk.votes.held = True
    assert b.answer(a, AppendEntries(1, 1, 0, entries(2, [1]), 1)) == []
    b.finish_vote()
    assert acknowledged(group) == {1: 2}


def test_entries_that_outran_their_term_to_the_disk_restore_it_on_restart():
    a, b, _ = group = Group("ABC", only="B")
    b.disk.votes.held = True
    b.answer(a, AppendEntries(4, 1, 0, entries(2, [4]), 1))
    group.restart(b)
    assert (b.term, b.vote, b.terms) == (4, None, [4])


@pytest.mark.parametrize("voters", ["A", "ABC"])
def test_candidate_neither_asks_nor_leads_before_its_own_vote_is_saved(voters):
    a, *others = group = Group(voters, priorities="A")
    a.disk.votes.held = True
    group.run(0.5)
    for other in others:
        a.answer(other, VoteReply(1, granted=True))
    assert (a.role, a.last_index) == ("candidate", 1)
    assert all(request.pre_vote for request in group.sent(sender=a))
    a.finish_vote()
    assert a.leading


def test_followers_commit_while_the_leader_is_still_writing():
    a, b, c = group = Group("ABC")
    group.elect(a)
    a.disk.writes.held = True
    index = a.propose()
    group.settle()
    assert (a.disk.log.last_index, b.disk.log.last_index, c.disk.log.last_index) == (index - 1, index, index)
    assert a.commit_index == index


@pytest.mark.parametrize("voters", ["A", "AB", "ABC"])
def test_leader_counts_itself_only_once_it_has_written(voters):
    a, *others = group = Group(voters)
    group.elect(a)
    group.crash(*others[1:])
    a.disk.writes.held = True
    index = a.propose()
    group.run(0.5)
    assert a.commit_index == index - 1
    a.finish_write()
    assert a.commit_index == index


def test_entry_that_is_replaced_and_restored_is_durable_only_after_the_last_write():
    a, b, c = group = Group("ABC", only="B")
    b.disk.writes.held = True
    x, y = entries(2, [1]), entries(2, [2])
    b.answer(a, AppendEntries(1, 1, 0, x, 1))
    b.answer(c, AppendEntries(2, 1, 0, y, 1))
    b.answer(a, AppendEntries(3, 1, 0, x, 1))
    b.finish_write()
    assert b.disk.log.entries == x
    while b.disk.writes:
        assert (b.raft.log.durable_index, acknowledged(group)[3]) == (1, 1)
        b.finish_write()
    assert acknowledged(group) == {1: 1, 2: 1, 3: 2}


def test_write_that_ends_in_a_later_term_is_durable_but_acknowledges_nothing():
    a, b, c = group = Group("ABC", only="B")
    b.disk.writes.held = True
    b.answer(a, AppendEntries(1, 1, 0, entries(2, [1, 1]), 1))
    b.answer(c, Heartbeat(2, 0, 1, 0.0))
    group.forget_sent()
    b.finish_write()
    assert (group.sent(), b.raft.log.durable_index) == ([], 3)


def test_entries_that_survive_a_term_change_are_acknowledged_with_no_new_traffic():
    a, b, c = group = Group("ABC", only="B")
    b.disk.writes.held = True
    b.answer(a, AppendEntries(1, 1, 0, entries(2, [1, 1, 1]), 1))
    b.answer(c, AppendEntries(2, 3, 1, [], 1))
    group.forget_sent()
    b.finish_write()
    assert (acknowledged(group, to=a), acknowledged(group, to=c)) == ({}, {2: 3})


def test_snapshot_that_is_written_in_a_later_term_campaigns_but_acknowledges_nothing():
    a, b, c = group = Group("ABC", only="B", logs={"B": [1] * 5})
    b.disk.writes.held = True
    b.answer(a, whole_snapshot(group, [1, 2, 2], 2))
    assert acknowledged(group) == {2: 1}
    b.answer(c, Heartbeat(3, 0, 1, 0.0))
    group.forget_sent()
    b.finish_write()
    assert (group.sent(), b.raft.log.durable_index) == ([], 4)
    group.restart(b)
    assert b.applied == entries(2, [1, 2, 2])


def test_grant_that_is_saved_after_its_term_has_passed_is_never_sent():
    a, b, c = group = Group("ABC", only="B")
    b.disk.votes.held = True
    b.answer(a, RequestVote(1, 1, 0))
    b.answer(c, RequestVote(2, 1, 0))
    b.finish_vote()
    assert group.sent() == []
    b.finish_vote()
    assert (group.sent(to=a), group.sent(to=c)) == ([], [VoteReply(2, granted=True)])


def test_own_vote_of_an_earlier_term_does_not_count_in_the_next():
    a, b, _ = group = a_in_role("pre-candidate")
    a.disk.votes.held = True
    a.answer(b, VoteReply(4, granted=True, pre_vote=True))
    a.answer(b, VoteReply(5, granted=False))
    a.finish_vote()
    group.run_until(lambda: a.role == "pre-candidate")
    a.answer(b, VoteReply(6, granted=True, pre_vote=True))
    assert (a.role, a.term) == ("pre-candidate", 5)
    a.finish_vote()
    a.answer(b, VoteReply(6, granted=True))
    assert (a.role, a.term) == ("candidate", 6)
    a.finish_vote()
    assert a.leading


def test_entries_stay_in_memory_until_the_leader_has_written_them():
    a, _, _, x = group = Group("ABC", learners="X", recent_cache_bytes=0, max_cache_bytes=0, quiescence=True)
    group.elect(a)
    group.isolate(x)
    a.disk.writes.held = True
    index = a.propose()
    group.run(0.25)
    group.heal()
    group.run(0.25)
    assert (x.applied_index, a.emitted(LoadEntries)) == (index, [])


@pytest.mark.parametrize("compacted_meanwhile", [False, True])
def test_entries_that_have_left_memory_are_read_back_for_a_follower(compacted_meanwhile):
    a, _, c = group = Group("ABC", max_append_bytes=200, quiescence=True)
    group.elect(a)
    group.isolate(c)
    for _ in range(10):
        a.propose()
    group.run(0.5)
    assert a.raft.log.cached == []
    a.disk.loads.held = True
    group.heal()
    group.run(0.5)
    assert (len(a.emitted(LoadEntries)), c.last_index) == (1, 2)
    if compacted_meanwhile:
        a.compact(8)
        a.finish_write()
    a.disk.loads.held = False
    group.run(0.25)
    assert c.applied == a.applied


def test_entries_read_back_for_a_place_that_the_follower_has_left_are_not_sent():
    a, _, c = group = Group("ABC", max_cache_bytes=0, recent_cache_bytes=0)
    group.elect(a)
    a.disk.loads.held = True
    with group.intercept(AppendEntries, to=c) as late:
        for _ in range(3):
            a.propose()
        group.settle()
    group.run_until(lambda: a.emitted(LoadEntries))
    group.replay(late.caught[:1])
    group.settle()
    group.forget_sent()
    a.disk.loads.held = False
    group.settle()
    assert group.sent(AppendEntries, to=c) == [AppendEntries(1, 3, 1, entries(4, [1, 1]), 5)]


def test_leader_whose_only_majority_includes_a_hung_disk_makes_way_for_the_others(quiescence):
    a, b, c, d, e = group = Group("ABCDE", quiescence=quiescence)
    group.elect(a)
    group.cut(a, b, c)
    e.disk.writes.held = e.disk.votes.held = True
    a.propose()
    index = a.raft.log.last_index
    group.run_until(lambda: all(replica.raft.log.commit_index >= index for replica in (b, c, d)))


def test_leader_stays_when_hung_disks_leave_nobody_a_majority(quiescence):
    a, b, c = group = Group("ABC", quiescence=quiescence)
    group.elect(a)
    b.disk.writes.held = c.disk.writes.held = True
    a.propose()
    assert not group.run(20, until=lambda: not a.leading)


def test_follower_counts_again_once_its_disk_has_come_back(quiescence):
    a, b, c, _, e = group = Group("ABCDE", quiescence=quiescence)
    group.elect(a)
    e.disk.writes.held = True
    a.propose()
    group.run(10)
    e.disk.writes.held = False
    group.run(1)
    group.cut(a, b, c)
    assert not group.run(10, until=lambda: not a.leading)


def stepped_down_over_a_hung_read(**settings):
    """A and B have the log, C is down, and D and E wait for A's disk."""
    a, _, c, d, e = group = Group("ABCDE", priorities="ABCDE", max_cache_bytes=0, recent_cache_bytes=0, **settings)
    group.elect(a)
    group.crash(d, e)
    a.propose()
    group.run(0.5)
    a.disk.loads.held = True
    group.crash(c)
    group.restart(d)
    group.restart(e)
    group.run_until(lambda: not a.leading)
    return group


@pytest.mark.parametrize("leases", [False, True])
def test_leader_that_stepped_down_over_a_hung_read_stays_out_until_the_read_finishes(quiescence, leases):
    a, b, *_ = group = stepped_down_over_a_hung_read(quiescence=quiescence, leases=leases)
    assert not group.run(20, until=lambda: a.leading)
    assert b.leading
    a.disk.loads.held = False
    group.run_until(lambda: a.leading)


def test_replica_with_a_hung_read_campaigns_again_if_nobody_else_can_win(quiescence):
    a, b, _, d, _ = group = stepped_down_over_a_hung_read(quiescence=quiescence)
    group.crash(b)
    a.disk.loads.clear()  # these never finish, and later ones do
    a.disk.loads.held = False
    group.run_until(lambda: a.leading and d.applied == a.applied)


def test_read_for_another_follower_does_not_pass_for_the_one_that_hangs(quiescence):
    a, *_ = group = stepped_down_over_a_hung_read(quiescence=quiescence)
    a.disk.loads.popleft()()
    assert len(a.disk.loads) == 1
    assert not group.run(20, until=lambda: a.leading)


def with_c_waiting_for_a_read(**settings):
    a, _, c = group = Group("ABC", max_cache_bytes=0, recent_cache_bytes=0, max_append_bytes=1, **settings)
    group.elect(a)
    group.crash(c)
    for _ in range(3):
        a.propose()
    group.run(0.5)
    a.disk.loads.held = True
    group.restart(c)
    group.run_until(lambda: a.disk.loads)
    return group


def commit_through_slow_reads(group, follower, read_s):
    index, due_s = group.leader.propose(), {replica: [] for replica in group.running}
    for replica in due_s:
        replica.disk.loads.held = True
    while follower.commit_index < index:
        assert group.now_s < 20 * read_s
        for replica, due in due_s.items():
            due += [group.now_s + read_s] * (len(replica.disk.loads) - len(due))
            while due and due[0] <= group.now_s:
                del due[0]
                replica.disk.loads.popleft()()
        group.run(0.25)


@pytest.mark.parametrize("read_s", [6, 9, 30])
def test_only_replica_that_can_lead_gets_through_reads_that_are_all_slow(quiescence, read_s):
    _, b, c = group = with_c_waiting_for_a_read(quiescence=quiescence)
    group.crash(b)
    commit_through_slow_reads(group, c, read_s)


@pytest.mark.parametrize("read_s", [6, 9])
def test_two_replicas_whose_reads_are_slow_do_not_step_down_in_turn_for_ever(quiescence, read_s):
    _, b, _, d, _ = group = stepped_down_over_a_hung_read(quiescence=quiescence)
    b.disk.loads.held = True
    group.run_until(lambda: b.leading)
    commit_through_slow_reads(group, d, read_s)


def test_timeout_for_reads_is_back_to_normal_after_a_quick_one(quiescence):
    a, b, _ = group = with_c_waiting_for_a_read(quiescence=quiescence)
    group.crash(b)
    group.run_until(lambda: not a.leading)
    a.disk.loads.popleft()()
    group.run_until(lambda: a.disk.loads)
    assert not group.run(7, until=lambda: not a.leading)
    for _ in range(2):
        a.disk.loads.popleft()()
    group.run_until(lambda: not a.leading, within_s=6)


def test_leader_that_lost_leadership_for_another_reason_does_not_back_off_over_a_hung_read(quiescence):
    a, b, c = group = with_c_waiting_for_a_read(quiescence=quiescence)
    group.run(6)
    group.crash(c)
    group.cut(a, b)
    a.propose()  # so B cannot win
    group.run_until(lambda: not a.leading)
    group.heal()
    group.run_until(lambda: a.leading, within_s=3)


def with_c_waiting_for_a_snapshot(quiescence):
    a, _, c = group = Group("ABC", quiescence=quiescence)
    group.elect(a)
    group.crash(c)
    a.propose()
    group.run(0.5)
    a.compact()
    a.disk.loads.held = True
    group.restart(c)
    group.run_until(lambda: a.disk.loads)
    return group


def test_snapshot_is_asked_for_again_only_once_its_read_has_ended(quiescence):
    """Each read that waits holds a part of the broker's memory budget."""
    a, _, c = group = with_c_waiting_for_a_snapshot(quiescence)
    group.run(10)
    assert len(a.emitted(LoadSnapshot)) == 1
    a.disk.loads.clear()
    a.disk.loads.held = False
    a.do(a.raft.snapshot_loaded, c.member, None)
    group.run_until(lambda: c.applied == a.applied, within_s=1)


def test_leader_steps_down_over_a_hung_read_of_a_snapshot_and_returns_when_it_ends(quiescence):
    a, b, c = group = with_c_waiting_for_a_snapshot(quiescence)
    group.crash(b)
    group.run_until(lambda: not a.leading, within_s=6)
    a.disk.loads.held = False
    group.run_until(lambda: c.applied == a.applied, within_s=3)
