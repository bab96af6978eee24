"""Entries that are read back from the disk for a follower that is behind are sent no faster than a set rate."""

import pytest

from quorumlog.partitions.raft.messages import AppendRefused, InstallSnapshot
from quorumlog.partitions.raft.throttle import CatchUpThrottle

from .harness.solo import SIZE, a_leads, accept, commit, hear_from
from .test_appender import NO_CACHE, ONE_AT_A_TIME, indexes

ENTRY_S = 1 / 64


class Charges(CatchUpThrottle, list):
    def spend(self, size_bytes, now_s):
        self.append(size_bytes)
        return now_s


def with_followers_behind(throttle, voters="ABC", helpers="B", **settings):
    """Entries 3 to 7 have committed and left memory. Each of the other followers has only entry 3 in flight."""
    a, *followers = group = a_leads(voters, **ONE_AT_A_TIME, **NO_CACHE, **settings)
    a.raft.context.throttle = throttle
    for _ in range(5):
        a.propose()
        for follower in followers[: len(helpers)]:
            accept(a, follower)
    return group


def test_senders_take_turns_and_idle_time_earns_nothing():
    throttle = CatchUpThrottle(100)
    assert [throttle.spend(50, now_s) for now_s in (1, 1, 9)] == [1.5, 2, 9.5]


def test_followers_that_are_behind_share_the_rate():
    a, _, _, d, e = group = with_followers_behind(CatchUpThrottle(SIZE / ENTRY_S), "ABCDE", "BC")
    assert [indexes(accept(a, follower, 3)) for follower in (d, e)] == [[4], [4]]
    assert [indexes(accept(a, follower, 4)) for follower in (d, e)] == [[], []]
    for turn, follower in enumerate((d, e), 1):
        group.run_until(lambda follower=follower: a.appender(follower).next_index == 6)
        assert group.now_s == turn * ENTRY_S


def test_follower_that_commits_are_waiting_for_is_neither_held_back_nor_charged():
    throttle = CatchUpThrottle(SIZE)
    a, b, c = group = with_followers_behind(throttle)
    hear_from(a, b, c, at_s=0.125)
    accept(a, c, 3)
    a.do(a.raft.peer_lost, b.broker, group.now_s)
    assert [indexes(accept(a, c, index)) for index in (4, 5)] == [[5], [6]]
    assert throttle.spend(0, group.now_s) == group.now_s + 1


def test_as_much_is_free_as_the_log_has_grown_by_since_the_first_read():
    a, _, c = with_followers_behind(charges := Charges())
    accept(a, c, 3)
    a.propose(bytes(SIZE // 2))
    for index in (4, 5, 6):
        accept(a, c, index)
    assert charges == [SIZE, SIZE // 2, SIZE]


@pytest.mark.parametrize("how", ["caught up", "probed"])
def test_growth_is_not_saved_up_for_the_next_time(how):
    a, b, c = with_followers_behind(charges := Charges())
    accept(a, c, 3)
    if how == "caught up":
        accept(a, c, 7)
    commit(a, b, 2)
    if how == "probed":
        a.do(a.raft.peer_returned, c.broker)
    accept(a, c, a.appender(c).next_index - 1)
    assert charges == [SIZE, SIZE]


def test_chunks_of_a_snapshot_are_charged():
    a, _, c = with_followers_behind(charges := Charges(), snapshot_chunk_bytes=10)
    a.compact()
    assert [type(message) for message in a.answer(c, AppendRefused(1, 3, 2, 1))] == [InstallSnapshot]
    assert charges == [10]
