from collections import Counter

import pytest

from quorumlog import Rejected, TopicExists, TopicNotFound, Unavailable
from quorumlog.broker.catalog.model import (
    AddTopic,
    BeginDelete,
    BeginMove,
    BrokerEntry,
    ChangeSettings,
    NoteFounders,
    NoteMoved,
    NoteSealed,
    PreferLeader,
    RegisterBroker,
)
from quorumlog.broker.catalog.placement import leader_order
from quorumlog.broker.catalog.state import CatalogState
from quorumlog.partitions.storage.metastore import Peer
from quorumlog.protocol.cluster import TopicSettings
from quorumlog.protocol.ids import CATALOG, PartitionId

ID, OTHER_ID = "a" * 32, "b" * 32
FIRST = PartitionId(ID, 0)


def catalog(brokers=3):
    state = CatalogState()
    state.execute(NoteFounders(tuple(Peer(n, f"disk-{n}", f"127.0.0.1:{n}", 0) for n in range(1, brokers + 1))))
    return state


def add(state, name="orders", topic_id=ID, partitions=1, replicas=None, alive=None, **settings):
    alive = list(state.brokers) if alive is None else alive
    return state.execute(AddTopic(name, topic_id, partitions, replicas, TopicSettings(**settings), alive))


@pytest.mark.parametrize("brokers", [3, 4, 5])
def test_leaders_spread_evenly_and_so_do_a_dead_brokers(brokers):
    state = catalog(brokers)
    placements = add(state, partitions=brokers * (brokers - 1)).placements
    assert set(Counter(it.brokers[0] for it in placements).values()) == {brokers - 1}
    for dead in state.brokers:
        heirs = sorted(it.brokers[1] for it in placements if it.brokers[0] == dead)
        assert heirs == [n for n in state.brokers if n != dead]


def test_topics_of_one_partition_take_turns():
    state = catalog()
    assert [add(state, f"t{n}", str(n) * 32).placements[0].brokers[0] for n in (1, 2, 3)] == [1, 2, 3]


@pytest.mark.parametrize(("brokers", "replicas"), [(1, 1), (2, 2), (3, 3), (5, 3)])
def test_replicas_default_to_three_or_every_broker(brokers, replicas):
    assert add(catalog(brokers)).describe().replicas == replicas


def test_dead_brokers_get_replicas_only_when_they_are_needed():
    assert {n for it in add(catalog(5), partitions=10, alive=[1, 3, 5]).placements for n in it.brokers} == {1, 3, 5}
    assert sorted(add(catalog(3), alive=[1, 3]).placements[0].brokers) == [1, 2, 3]


def test_transfer_outranks_priority_which_outranks_placement():
    state = catalog()
    add(state)
    state.execute(RegisterBroker(BrokerEntry(3, "disk-3", "127.0.0.1:3", 5)))
    assert leader_order(state.placement(FIRST), state.brokers) == (3, 1, 2)
    state.execute(PreferLeader(FIRST, 2))
    assert leader_order(state.placement(FIRST), state.brokers) == (2, 3, 1)


def test_hearsay_never_replaces_what_a_broker_said_of_itself():
    state = catalog()
    state.execute(NoteFounders((Peer(1, "disk-1", "old:1", 0),)))
    assert state.brokers[1].address == "127.0.0.1:1"


def test_another_disk_is_another_member():
    state = catalog()
    old = add(state).placements[0].member_on(1)
    state.execute(RegisterBroker(BrokerEntry(1, "new disk", "127.0.0.1:1", 0)))
    assert old not in state.placement(FIRST).voters and state.placement(FIRST).brokers == [1, 2, 3]


def test_repeated_creation_is_recognised_by_its_id():
    state = catalog()
    assert add(state) == add(state)
    with pytest.raises(TopicExists):
        add(state, topic_id=OTHER_ID)


def test_name_is_free_only_once_every_partition_is_sealed():
    state = catalog()
    add(state, partitions=2)
    state.execute(BeginDelete(ID))
    state.execute(NoteSealed(ID, [0]))
    with pytest.raises(Unavailable, match="being deleted"):
        add(state, topic_id=OTHER_ID)
    assert ID not in state.deleted
    state.execute(NoteSealed(ID, [1]))
    state = CatalogState(state.encode())
    assert ID in state.deleted
    with pytest.raises(TopicNotFound):
        add(state)
    assert add(state, topic_id=OTHER_ID).id == OTHER_ID


@pytest.mark.parametrize(
    "options",
    [
        {"partitions": 0},
        {"partitions": 4097},
        {"replicas": 0},
        {"replicas": 4},
        {"segment_bytes": 1023},
        {"retention_ms": -1},
        {"topic_id": CATALOG.topic_id},
    ],
)
def test_wrong_topic_is_refused_and_changes_nothing(options):
    state = catalog()
    before = state.encode()
    with pytest.raises(Rejected):
        add(state, **options)
    assert state.encode() == before


def test_altering_leaves_what_is_not_named_and_zero_turns_retention_off():
    state = catalog()
    add(state, retention_ms=5, retention_bytes=6)
    assert state.execute(ChangeSettings(ID, 0, None, 2048)).settings == TopicSettings(None, 6, 2048)


def test_replica_is_kept_until_the_latest_move_has_finished():
    state = catalog(5)
    add(state)
    state.execute(BeginMove(FIRST, [2, 3, 4]))
    state.execute(BeginMove(FIRST, [2, 3, 5]))
    state.execute(NoteMoved(FIRST, 1))
    assert all(map(state.placement(FIRST).member_on, state.brokers))
    state.execute(NoteMoved(FIRST, 2))
    assert list(filter(state.placement(FIRST).member_on, state.brokers)) == [2, 3, 5]


def test_broker_that_returns_to_a_partition_is_a_new_member():
    state = catalog()
    old = add(state).placements[0].member_on(1)
    for command in (BeginMove(FIRST, [2, 3]), NoteMoved(FIRST, 1), BeginMove(FIRST, [1, 2, 3])):
        state.execute(command)
    assert state.placement(FIRST).member_on(1) not in (None, old)


@pytest.mark.parametrize(
    "command",
    [
        BeginMove(FIRST, []),
        BeginMove(FIRST, [1, 1]),
        BeginMove(FIRST, [9]),
        BeginMove(PartitionId(ID, -1), [1]),
        PreferLeader(FIRST, 9),
        PreferLeader(PartitionId(ID, 1), 1),
    ],
)
def test_wrong_move_or_transfer_is_refused(command):
    state = catalog()
    add(state)
    with pytest.raises(Rejected):
        state.execute(command)
