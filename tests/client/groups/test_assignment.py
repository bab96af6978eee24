"""Sharing partitions out, a generation at a time."""

from hypothesis import given
from hypothesis import strategies as st
from msgspec.msgpack import encode

from quorumlog.client.groups.assignment import SHARE_DECODER, StickyOffer, assign_partitions
from quorumlog.protocol.groups import MemberView, Share
from quorumlog.protocol.ids import PartitionId

T, U = "1" * 32, "2" * 32


def member(name, partitions, kept=(), leaving=(), topic=T, granted=None):
    share = Share(name, [PartitionId(topic, n) for n in ([*kept, *leaving] if granted is None else granted)])
    return MemberView(name, "", encode(StickyOffer(topic, partitions, list(kept), list(leaving))), share)


def outcome(members):
    """What each member keeps, what it must give up, and whether it awaits more."""
    found = {}
    for share in assign_partitions(members):
        grant = SHARE_DECODER.decode(share.data)
        kept = [it.number for it in share.partitions if it.number not in grant.leaving]
        found[share.member] = kept, grant.leaving, grant.awaits
    return found


@given(st.integers(1, 7).flatmap(lambda n: st.tuples(st.just(n), st.lists(st.integers(-1, n - 1), min_size=1))))
def test_two_generations_reach_balance_with_the_fewest_moves_and_never_two_holders(case):
    count, holders = case
    partitions = len(holders)
    before = {str(m): [n for n, holder in enumerate(holders) if holder == m] for m in range(count)}
    first = outcome([member(name, partitions, kept) for name, kept in before.items()])
    assert sorted(n for kept, leaving, _ in first.values() for n in kept + leaving) == list(range(partitions))
    assert all(set(before[name]) <= {*kept, *leaving} for name, (kept, leaving, _) in first.items())

    second = outcome([member(name, partitions, kept) for name, (kept, _, _) in first.items()])
    assert all(not leaving and not awaits for _, leaving, awaits in second.values())
    assert sorted(n for kept, _, _ in second.values() for n in kept) == list(range(partitions))
    loads = sorted(len(kept) for kept, _, _ in second.values())
    assert loads[-1] - loads[0] <= 1
    fewest = sum(max(0, had - load) for had, load in zip(sorted(map(len, before.values())), loads, strict=True))
    assert sum(len(set(before[name]) - set(second[name][0])) for name in before) == fewest


def test_partition_stays_with_a_member_that_has_yet_to_give_it_up():
    assert outcome([member("a", 2, [1], [0]), member("b", 2)]) == {"a": ([1], [0], False), "b": ([], [], True)}


def test_each_topic_is_shared_among_its_own_consumers():
    shares = assign_partitions([member("a", 2), member("b", 1, topic=U), member("c", 2)])
    assert {it.member: it.partitions for it in shares} == {
        "a": [PartitionId(T, 0)],
        "b": [PartitionId(U, 0)],
        "c": [PartitionId(T, 1)],
    }


def test_claims_that_are_unfounded_or_unreadable_count_for_nothing():
    members = [member("a", 2, [1, 1, 9], granted=[]), member("b", 2, [1]), MemberView("c", "", b"?")]
    assert outcome(members) == {"a": ([0], [], False), "b": ([1], [], False)}
