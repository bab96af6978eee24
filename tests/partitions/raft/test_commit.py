"""When an entry counts as committed, and how followers come to know."""

from itertools import product

import pytest

from quorumlog.partitions.raft.entries import InitialEntry
from quorumlog.partitions.raft.messages import AppendAccepted, AppendEntries, Heartbeat

from .harness import Group, entries


@pytest.mark.parametrize("learners", ["", "XY"])
@pytest.mark.parametrize("voters", ["A", "AB", "ABC", "ABCD", "ABCDE"])
def test_entry_commits_exactly_when_most_voters_have_it_on_disk(voters, learners):
    for writes in product((0, 1, 2) if len(voters) < 5 else (0, 2), repeat=len(voters)):
        a, *_ = group = Group(voters, learners=learners)
        group.elect(a)
        voting = group.replicas[: len(voters)]
        for voter in voting:
            voter.disk.writes.held = True
        a.propose()
        a.propose()
        group.settle()
        for voter, count in zip(voting, writes, strict=True):
            for _ in range(count):
                voter.finish_write()
        group.settle()
        on_most = [n for n in (0, 1, 2) if 2 * sum(count >= n for count in writes) > len(voters)]
        assert a.commit_index == 2 + max(on_most), writes


def old_entry_on_a_majority():
    """A leads in term 3 and has spread its entry of term 1 to B and C. E, cut off, has one of term 2 there."""
    logs = {"A": [1], "E": [2]}
    a, b, c, d, e = group = Group("ABCDE", logs=logs, terms=dict.fromkeys("ABCD", 2), max_append_bytes=1)
    group.isolate(d, e)
    newer = group.intercept(
        AppendEntries, where=lambda sent: sent.to.terms == [1] and any(e.term == 3 for e in sent.message.entries)
    )
    group.elect(a)
    assert (b.terms, c.terms, a.appender(b).match_index, a.appender(c).match_index) == ([1], [1], 2, 2)
    return group, newer


def test_old_entry_on_a_majority_is_not_committed_and_can_be_replaced():
    group, _ = old_entry_on_a_majority()
    a, b, _, _, e = group
    assert a.commit_index == 1
    group.crash(a)
    group.heal()
    group.elect(e)
    assert [entry.term for entry in b.applied] == [2, 4]


def test_old_entry_commits_under_one_of_the_current_term():
    group, newer = old_entry_on_a_majority()
    a, *_, e = group
    newer.release()
    group.settle()
    assert a.commit_index == 3
    group.crash(a)
    group.heal()
    group.run(10)
    assert [entry.term for entry in e.applied][:2] == [1, 3]


def test_idle_new_leader_commits_what_it_inherited_even_with_a_full_backlog(quiescence):
    a, *_ = group = Group("ABC", logs={"A": [1, 1, 1]}, max_backlog_bytes=100, quiescence=quiescence)
    group.elect(a, settle=False)
    assert not a.leading.accepts_proposals
    group.run(0.25)
    for replica in group:
        assert replica.applied == [*entries(2, [1, 1, 1]), InitialEntry(5, 2)]


def test_follower_commits_no_further_than_the_append_reaches():
    a, b, _ = Group("ABC", only="B", logs={"B": [1] * 8})
    assert b.answer(a, AppendEntries(2, 3, 1, entries(4, [1, 1]), commit_index=9)) == [AppendAccepted(2, 5)]
    assert b.applied_index == 5


@pytest.mark.parametrize("lagging_log", [[], [1, 1, 1, 1]], ids=["short", "divergent"])
def test_heartbeat_announces_no_more_than_the_follower_has_matched(lagging_log, quiescence):
    a, _, c = group = Group("ABC", logs={"A": [2, 2], "B": [2, 2], "C": lagging_log}, quiescence=quiescence)
    with group.intercept(AppendEntries, to=c):
        group.elect(a)
    assert (a.commit_index, c.applied) == (4, [])
    assert {heartbeat.commit_index for heartbeat in group.sent(Heartbeat, to=c)} == {0}
    group.run(0.4)
    assert c.applied == a.applied
    assert group.sent(Heartbeat, to=c)[-1].commit_index == 4


@pytest.mark.parametrize("announce_commits", [False, True])
def test_commit_is_announced_at_once_only_if_the_settings_ask(announce_commits):
    a, b, _ = group = Group("ABC", announce_commits=announce_commits)
    group.elect(a)
    index = a.propose()
    group.settle()
    assert b.commit_index == (index if announce_commits else index - 1)
