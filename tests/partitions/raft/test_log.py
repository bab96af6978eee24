"""The log by itself: which entries it keeps in memory, what they count for, and which are on disk."""

import pytest
from msgspec.structs import replace

from quorumlog.partitions.raft.entries import Configuration, ConfigurationEntry, Snapshot, TermStart, entry_bytes
from quorumlog.partitions.raft.log import RaftLog

from .harness import entries, entry

SIZE = entry_bytes(entry(0, 0))


def version(number):
    return Configuration((), version=number)


def log_of(terms, committed=1):
    """Entries of these terms from index 2, in one write, which has the id 1 and has not finished."""
    log = RaftLog([TermStart(1, 0)], 1, version(0), [])
    log.append(entries(2, terms))
    log.commit(committed)
    return log


def in_memory(log):
    assert log.cached_bytes == sum(map(entry_bytes, log.cached))
    return [it.index for it in log.cached]


def test_recovered_log_is_durable_and_its_uncommitted_tail_is_its_backlog():
    log = RaftLog(
        [TermStart(1, 0), TermStart(3, 1), TermStart(4, 2), TermStart(5, 3)], 3, version(0), entries(4, [2, 3])
    )
    assert [log.term_at(index) for index in range(7)] == [None, 0, 0, 1, 2, 3, None]
    assert (log.durable_index, log.writing, log.backlog_bytes, in_memory(log)) == (5, False, 2 * SIZE, [4, 5])


def test_entry_leaves_the_backlog_once_it_is_both_committed_and_durable():
    log = log_of([1, 1, 1], committed=2)
    log.append(entries(5, [1]))
    backlogs = [log.backlog_bytes]
    for step, argument in [(log.written, 1), (log.commit, 3), (log.commit, 5), (log.written, 2), (log.written, 2)]:
        step(argument)
        backlogs.append(log.backlog_bytes)
    assert backlogs == [count * SIZE for count in (4, 3, 2, 1, 0, 0)]
    assert log.appended_bytes == 4 * SIZE


def test_commit_that_is_no_news_applies_nothing():
    log = log_of([1, 1], committed=3)
    log.effects.clear()
    log.commit(3)
    log.commit(2)
    assert (log.effects, log.commit_index) == ([], 3)


@pytest.mark.parametrize(
    ("keep", "through_index", "left"),
    [(0, None, [5, 6]), (0, 9, [5, 6]), (0, 2, [3, 4, 5, 6]), (3, None, [4, 5, 6]), (5, None, [2, 3, 4, 5, 6])],
)
def test_eviction_takes_the_oldest_settled_entries_and_no_more_than_asked(keep, through_index, left):
    log = log_of([1] * 5, committed=4)
    log.written(1)
    log.evict(keep * SIZE, through_index)
    assert in_memory(log) == left


def test_entries_come_from_memory_until_they_fill_a_message():
    log = log_of([1] * 5, committed=3)
    log.written(1)
    log.evict(0)
    found = [log.cached_from(first, size) for first, size in [(2, 999), (3, 999), (4, SIZE), (4, SIZE + 1), (5, 999)]]
    assert [[it.index for it in each] for each in found] == [[], [], [4], [4, 5], [5, 6]]


@pytest.mark.parametrize("written_first", [False, True])
def test_truncated_entries_count_for_nothing(written_first):
    log = log_of([1, 2, 3])
    if written_first:
        log.written(1)
    log.truncate(3)
    assert (in_memory(log), log.backlog_bytes, log.last_term) == ([2], SIZE, 1)
    assert log.durable_index == (2 if written_first else 1)
    log.append(entries(3, [4]))
    for write_id, durable_index in [(1, 2), (2, 2), (3, 3)]:
        log.written(write_id)
        assert log.durable_index == durable_index


@pytest.mark.parametrize("written_first", [False, True])
def test_snapshot_replaces_all_and_only_its_own_write_makes_it_durable(written_first):
    log = log_of([1] * 5, committed=2)
    log.append([ConfigurationEntry(7, 1, version(1))])
    if written_first:
        log.written(2)
    log.replace(Snapshot(4, 2, version(2), b""))
    log.written(2)
    assert (log.durable_index, in_memory(log), log.backlog_bytes) == (2, [], 0)
    assert (log.configuration, log.superseded_configuration) == (version(2), None)
    log.append(entries(5, [2, 2, 2]))
    log.commit(5)
    log.written(4)
    assert (log.durable_index, log.backlog_bytes, log.start_index) == (7, 2 * SIZE, 4)


def test_compaction_keeps_the_term_of_the_last_entry_that_it_drops():
    log = log_of([1, 2, 2, 3], committed=5)
    log.compact(3)
    assert [log.term_at(index) for index in range(2, 6)] == [None, 2, 2, 3]
    assert [log.last_possible_match(9, term) for term in (0, 1)] == [2, 2]


@pytest.mark.parametrize(("index", "term", "match"), [(9, 0, 1), (9, 1, 3), (9, 2, 3), (9, 3, 5), (2, 3, 2)])
def test_possible_match_passes_over_the_entries_of_later_terms(index, term, match):
    assert log_of([1, 1, 3, 3]).last_possible_match(index, term) == match


def test_configuration_is_superseded_until_its_successor_commits():
    log = log_of([1])
    log.append([ConfigurationEntry(3, 1, version(1)), ConfigurationEntry(4, 1, version(2))])
    superseded = []
    for index in (2, 3, 4):
        log.commit(index)
        superseded.append(log.superseded_configuration)
    assert superseded == [version(1), version(1), None]


@pytest.mark.parametrize(("highest_position", "time_ms", "found"), [(2, 50, True), (2, 51, False), (1, 0, False)])
def test_entry_is_found_by_time_only_if_it_holds_a_record_that_late(highest_position, time_ms, found):
    assert (
        replace(entry(2, 1), highest_position=highest_position, newest_record_ms=50).has_record_from(time_ms) == found
    )
