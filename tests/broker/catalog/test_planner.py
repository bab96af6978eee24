from collections import Counter

import pytest

from quorumlog import Rejected
from quorumlog.broker.catalog.layout import MAX_MOVES
from quorumlog.broker.catalog.model import (
    BeginRebalance,
    BeginRemoval,
    BrokerEntry,
    ChangeSettings,
    NoteMoved,
    QueueMoves,
    RegisterBroker,
    UndoMoves,
)
from quorumlog.broker.catalog.planner import plan_rebalance, plan_repairs

from .test_state import FIRST, ID, OTHER_ID, add, catalog


def join(state, *brokers):
    for n in brokers:
        state.execute(RegisterBroker(BrokerEntry(n, f"disk-{n}", f"127.0.0.1:{n}", 0)))


def finish(state):
    state.execute(QueueMoves(plan_repairs(state, list(state.brokers)), state.revision))
    while moving := [(partition, it) for partition, it in state.placements() if it.moving]:
        assert sum(bool(it.origin) for _, it in moving) <= MAX_MOVES
        state.execute(NoteMoved(moving[0][0], moving[0][1].version))


def spread_of(brokers, among):
    counts = Counter(brokers)
    return max(counts[n] for n in among) - min(counts[n] for n in among)


@pytest.mark.parametrize(
    ("partitions", "replicas", "joiners"), [(30, 3, 2), (7, 2, 1), (1, 3, 2), (20, 1, 4), (9, 3, 0)]
)
def test_rebalance_evens_replicas_and_leaders_and_copies_only_to_the_newcomers(partitions, replicas, joiners):
    state = catalog()
    add(state, partitions=partitions, replicas=replicas)
    add(state, "other", OTHER_ID, partitions=6)
    before = dict(state.placements())
    join(state, *range(4, 4 + joiners))
    state.execute(BeginRebalance(plan_rebalance(state, list(state.brokers))))
    finish(state)
    after = {it: placement for it, placement in state.placements() if state.name_of(it)}
    assert spread_of((n for it in after.values() for n in it.brokers), state.brokers) <= 1
    assert spread_of((it.brokers[0] for it in after.values()), state.brokers) <= 1
    assert all(n > 3 for partition, it in after.items() for n in it.brokers if n not in before[partition].brokers)
    assert plan_rebalance(state, list(state.brokers)) == []


def test_rebalance_gives_a_dead_broker_nothing():
    state = catalog()
    add(state, partitions=8)
    join(state, 4)
    assert plan_rebalance(state, [1, 2, 3]) == []


def test_up_to_five_brokers_vote_on_the_catalog_and_a_second_waits_for_a_third():
    state, voters = catalog(1), []
    for n in range(2, 8):
        join(state, n)
        voters.append(len(state.system[0].voters))
    assert voters == [1, 3, 4, 5, 5, 5]
    state.execute(BeginRemoval(1, alive=True))
    assert state.system[0].brokers == [2, 3, 4, 5, 6] and 1 in state.brokers
    finish(state)
    assert [it.broker for it in state.system[0].learners] == [7] and state.removed == {"disk-1": 1}


def test_removed_disk_cannot_register_and_its_id_can():
    state = catalog(4)
    state.execute(BeginRemoval(4, alive=False))
    finish(state)
    join(state, 4)
    assert 4 not in state.brokers
    state.execute(RegisterBroker(BrokerEntry(4, "new disk", "127.0.0.1:4", 0)))
    assert 4 in state.brokers


def test_cancelling_more_replicas_takes_the_wish_back_too():
    state = catalog()
    add(state, partitions=2 * MAX_MOVES, replicas=1)
    before = [it.brokers for it in state.topics[ID].placements]
    state.execute(ChangeSettings(ID, None, None, None, replicas=3))
    state.execute(QueueMoves(plan_repairs(state, [1, 2, 3]), state.revision))
    state.execute(UndoMoves())
    finish(state)
    assert [it.brokers for it in state.topics[ID].placements] == before
    assert state.topics[ID].describe().replicas == 1


def test_plan_that_was_made_on_an_older_catalog_is_void():
    state = catalog(4)
    add(state)
    state.execute(BeginRemoval(1, alive=True))
    stale = QueueMoves(plan_repairs(state, [1, 2, 3, 4]), state.revision)
    state.execute(UndoMoves())
    state.execute(stale)
    assert state.placement(FIRST).target == [1, 2, 3]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (BeginRemoval(9, alive=False), "there is no broker 9"),
        (BeginRemoval(1, alive=True), "is the last one"),
        (ChangeSettings(ID, None, None, 2048, partitions=1), "can only grow"),
        (ChangeSettings(ID, None, None, 2048, partitions=3), "--index-keys cannot gain"),
        (ChangeSettings(ID, None, None, 2048, replicas=2), "each replica needs a broker"),
    ],
)
def test_wrong_change_is_refused_and_changes_nothing(command, words):
    state = catalog(1)
    add(state, partitions=2, index_keys=True)
    before = state.encode()
    with pytest.raises(Rejected, match=words):
        state.execute(command)
    assert state.encode() == before
