"""Making followers' logs match the leader's."""

from quorumlog.partitions.raft.messages import AppendAccepted, AppendEntries, AppendRefused, HeartbeatReply
from quorumlog.partitions.raft.writes import AppendToLog, TruncateLog

from .harness import Group, entries


def test_divergent_logs_converge_and_are_cut_only_from_the_first_conflict(quiescence):
    logs = {
        "A": [1, 1, 3, 3, 5],
        "B": [1, 1, 3, 3],
        "C": [1],
        "D": [1, 1, 3, 3, 5, 5, 5],
        "E": [1, 1, 3, 3, 6, 6],
        "F": [1, 1, 3, 4, 4, 4, 4],
        "G": [1, 2, 2, 2, 2, 2, 2, 2],
    }
    a, *_ = group = Group("ABCDEFG", logs=logs, terms=dict.fromkeys(logs, 6), quiescence=quiescence)
    group.elect(a)
    assert [replica.terms for replica in group] == [[1, 1, 3, 3, 5, 7]] * 7
    cuts = {replica.name: [cut.index for cut in replica.emitted(TruncateLog)] for replica in group}
    assert cuts == {"A": [], "B": [], "C": [], "D": [7], "E": [6], "F": [5], "G": [3]}


def test_append_whose_predecessor_is_missing_or_different_is_refused():
    a, b, _ = Group("ABC", only="B", logs={"B": [1, 1]})
    assert b.answer(a, AppendEntries(3, 5, 1, entries(6, [3]), 6)) == [AppendRefused(3, 5, 3, 1)]
    assert b.answer(a, AppendEntries(3, 3, 2, entries(4, [3]), 4)) == [AppendRefused(3, 3, 2, 1)]
    assert (b.terms, b.commit_index) == ([1, 1], 1)


def test_late_copy_of_an_append_takes_nothing_back():
    for commit_index in (2, 7):
        a, b, _ = Group("ABC", only="B")
        b.answer(a, AppendEntries(1, 1, 0, entries(2, [1] * 8), commit_index))
        assert b.answer(a, AppendEntries(1, 3, 1, entries(4, [1, 1]), 1)) == [AppendAccepted(1, 9)]
        assert (b.last_index, b.commit_index) == (9, commit_index)
        assert (len(b.emitted(AppendToLog)), b.emitted(TruncateLog)) == (1, [])


def test_long_conflict_costs_round_trips_by_the_term():
    ours, theirs = [1] * 5 + [2] * 700 + [4] * 700 + [6] * 700, [1] * 5 + [3] * 1000 + [5] * 1500
    a, b = group = Group("AB", logs={"A": ours, "B": theirs})
    group.elect(a)
    assert b.terms == [*ours, 7]
    assert 1 <= len(group.sent(AppendRefused)) <= 5


def test_replies_out_of_order_never_move_a_follower_back():
    a, b, _ = group = Group("ABC")
    group.elect(a)
    for _ in range(4):
        a.propose()
    group.settle()
    for late in (AppendAccepted(1, 3), AppendRefused(1, 4, 1, 0), AppendRefused(1, 6, 2, 1)):
        assert a.answer(b, late) == []
        assert (a.appender(b).match_index, a.appender(b).next_index) == (6, 7)


def test_late_refusal_with_an_old_hint_resumes_above_the_match():
    a, b, _ = group = Group("ABC")
    group.elect(a)
    group.isolate(b)
    a.propose()
    a.propose()
    a.answer(b, AppendRefused(1, 3, 1, 0))
    assert (a.appender(b).match_index, a.appender(b).next_index) == (2, 3)


def test_acknowledgement_from_an_earlier_leadership_earns_no_credit():
    a, b, _ = group = Group("ABC", logs={"A": [1]}, terms={"B": 1, "C": 1})
    group.intercept(AppendEntries)
    group.elect(a)
    a.answer(b, AppendAccepted(1, a.last_index))
    assert (a.appender(b).match_index, a.commit_index) == (0, 1)


def test_silent_follower_is_paused_at_the_window_and_restarted_by_heartbeats(quiescence):
    a, b, c = group = Group("ABC", max_in_flight_bytes=3000, quiescence=quiescence)
    group.elect(a)
    with group.intercept(AppendEntries, to=c) as lost:
        for _ in range(10):
            a.propose(bytes(1000))
        group.settle()
    assert len(lost.caught) == 3
    assert (b.last_index, a.commit_index, c.last_index) == (12, 12, 2)
    with group.intercept(HeartbeatReply, sender=c):
        group.run(0.5)
    assert c.last_index == 2
    group.run(0.3)
    assert c.applied == a.applied


def test_lost_acknowledgement_is_asked_for_again(quiescence):
    a, _ = group = Group("AB", quiescence=quiescence)
    group.elect(a)
    with group.intercept(AppendAccepted):
        index = a.propose()
        group.settle()
    group.run_until(lambda: a.commit_index == index, within_s=0.3)


def test_full_backlog_stops_proposals_until_it_commits():
    a, *_ = group = Group("ABC", max_backlog_bytes=2000)
    group.elect(a)
    a.propose(bytes(1000))
    a.propose(bytes(1000))
    assert not a.leading.accepts_proposals
    group.settle()
    assert a.leading.accepts_proposals
    assert a.raft.log.backlog_bytes == 0
