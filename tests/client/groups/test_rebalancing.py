"""Members that come, go, dawdle and vanish."""

from random import Random

import pytest
import trio

from quorumlog import PartitionLost
from quorumlog.protocol.replies import Code
from quorumlog.protocol.requests import CommitPositions, GroupHeartbeat, JoinGroup, SyncGroup
from tests.client.fake_cluster import Asked, lose_answer, refuse

from .virtual import Worker, drain, everything, places, until, virtual


@pytest.mark.parametrize("troubled", [False, True])
@pytest.mark.parametrize("seed", range(4))
@virtual
async def test_members_that_come_and_go_handle_each_record_once_and_in_order(cluster, seed, troubled):
    random, handled, workers = Random(seed), [], []
    await cluster.fill(150)
    if troubled:
        fates = [Asked.serve] * 12 + [refuse(Code.INTERRUPTED), lose_answer_and_abandon]
        for kind in (JoinGroup, SyncGroup, GroupHeartbeat, CommitPositions):
            cluster.scripts[kind] = lambda asked: random.choice(fates)(asked)
    while len(set(handled)) < 600:
        if troubled and random.random() < 0.1:
            cluster.rig.store.elect()
        if len(workers) > random.randrange(1, 7):
            workers.pop(random.randrange(len(workers))).consumer.stop()
        else:
            workers.append(Worker(cluster, handled, pace_s=random.choice([0.02, 0.1, 0.7])))
        await trio.sleep(random.uniform(0.05, 1))
    assert sorted(handled, key=lambda place: place[0]) == everything(150)


def lose_answer_and_abandon(asked):
    lose_answer(asked)
    asked.session.cluster.disconnect(broker=0)


@virtual
async def test_slow_handler_keeps_its_place_and_its_partition_while_the_others_move(cluster):
    await cluster.fill(5)
    async with cluster.consumer() as consumer:
        for _ in range(16):
            record = await anext(consumer)
        others = [Worker(cluster) for _ in range(3)]
        await trio.sleep(1)
        assert cluster.shares()[0] == [record.partition] and list(map(len, cluster.shares())) == [1] * 4
        await trio.sleep(300)
        await consumer.commit(record)
        assert [worker.handled for worker in others] == [[]] * 3


@virtual
async def test_partitions_of_a_batch_in_hand_move_only_once_it_is_done(cluster):
    await cluster.fill(5)
    async with cluster.consumer() as consumer:
        batches = consumer.batches(20, max_wait=1)
        assert len(await anext(batches)) == 20
        other = Worker(cluster)
        await cluster.fill(1)
        await trio.sleep(300)
        assert cluster.shares() == [[0, 1, 2, 3], []] and other.handled == []
        mine = places(await anext(batches))
        assert len(mine) == 2 and sorted(mine + other.handled) == [(n, 5) for n in range(4)]


@pytest.mark.parametrize("in_time", [True, False])
@virtual
async def test_partition_that_must_move_waits_a_session_for_the_users_commit(cluster, in_time):
    await cluster.fill(5)
    async with cluster.consumer(auto_commit=False) as consumer:
        for _ in range(20):
            await anext(consumer)
        other = Worker(cluster)
        with trio.move_on_after(9 if in_time else 12):
            await anext(consumer)
        if in_time:
            await consumer.commit()
        else:
            with pytest.raises(PartitionLost, match="t/2, t/3"):
                await consumer.commit()
        await trio.sleep(1)
        assert cluster.shares() == [[0, 1], [2, 3]] and cluster.saved() == dict.fromkeys(range(4), 5)
        assert len(other.handled) == (0 if in_time else 10)


@virtual
async def test_dropped_member_cannot_commit_discards_what_it_fetched_and_comes_back(cluster):
    await cluster.fill(5)
    async with cluster.consumer(broker=2, timeout=100) as consumer:
        record = await anext(consumer)
        cluster.kill(2)
        assert sorted(await drain(cluster)) == everything(5)
        await cluster.fill(1)
        cluster.down.clear()
        for late in (None, record, None):
            with pytest.raises(PartitionLost, match=f"lost t/{record.partition} .* group g"):
                await consumer.commit(late)
        assert sorted(places([await anext(consumer) for _ in range(4)])) == [(n, 5) for n in range(4)]
        await consumer.commit()
        assert cluster.saved() == dict.fromkeys(range(4), 6)


@virtual
async def test_member_that_is_cut_off_stops_handing_out_before_its_partitions_move(cluster):
    await cluster.fill(100)
    cut_off = Worker(cluster, pace_s=0.1, broker=2, timeout=100)
    await until(lambda: cut_off.handled)
    cluster.kill(2)
    successor = Worker(cluster, pace_s=1)
    await until(lambda: successor.handled)
    count = len(cut_off.handled)
    await trio.sleep(30)
    assert len(cut_off.handled) == count < 400
    cluster.down.clear()
    await until(lambda: len(cut_off.handled) > count)


@virtual
async def test_coordinators_outage_costs_no_member_its_place(cluster):
    await cluster.fill(100)
    handled = []
    for _ in range(2):
        Worker(cluster, handled, pace_s=0.1)
    await until(lambda: list(map(len, cluster.shares())) == [2, 2])  # which two depends on how their joins fall
    generation = cluster.rig.store.state.group("g").generation.number
    cluster.rig.store.depose()
    await trio.sleep(20)
    cluster.rig.store.elect()
    await until(lambda: cluster.saved() == dict.fromkeys(range(4), 100))
    assert sorted(handled) == everything(100)
    assert cluster.rig.store.state.group("g").generation.number == generation


@virtual
async def test_join_may_outlast_the_clients_timeout(cluster):
    await cluster.fill(1)
    Worker(cluster, pace_s=10**6, broker=2, timeout=10**6, session_timeout=60)
    await until(cluster.shares)
    cluster.kill(2)
    assert sorted(await drain(cluster, timeout=2)) == everything(1)


@virtual
async def test_run_to_the_end_waits_for_partitions_that_are_on_their_way(cluster):
    await cluster.fill(5)
    async with cluster.consumer() as consumer:
        await anext(consumer.batches(20, max_wait=1))
        other = Worker(cluster, follow=False)
        await trio.sleep(60)
        assert not other.ended
    await until(lambda: other.ended)
    assert sorted(other.handled) == everything(5)


@virtual
async def test_members_of_one_group_may_consume_different_topics(cluster):
    cluster.create("u", 1)
    await cluster.fill(2)
    await cluster.fill(3, "u")
    on_t, on_u = Worker(cluster), Worker(cluster, topic="u")
    await trio.sleep(1)
    assert (sorted(on_t.handled), on_u.handled) == (everything(2), everything(3, 1))
    assert await drain(cluster, topic="u") == []  # there is no partition left for this one
