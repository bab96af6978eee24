"""Brokers that join and leave, and topics that change shape, on the simulated cluster."""

from collections import Counter
from unittest.mock import patch

import pytest
import trio
from msgspec.structs import replace

from quorumlog import Rejected
from quorumlog.broker.process.node import Node
from quorumlog.client.internal import send_request
from quorumlog.partitions.storage.storage import Storage
from quorumlog.protocol.ids import CATALOG, GROUPS
from quorumlog.protocol.partitioner import partition_for_key
from quorumlog.protocol.requests import CancelMoves, ListMoves, Rebalance, RemoveBroker
from tests.scenarios.failures.support import CALM, writing
from tests.simulation.cluster import simulated

from .changes import at_rest, catalog_of, values

_STEPS = ["configuration change", "learner founded", "joint configuration"]


@pytest.mark.parametrize(
    ("step", "victim"),
    [
        pytest.param(step, victim, marks=[] if (step, victim) == (_STEPS[2], "leader") else pytest.mark.thorough)
        for step in _STEPS
        for victim in ("leader", "joiner")
    ],
)
@simulated(brokers=1, raft=CALM)
async def test_cluster_grows_to_three_and_shrinks_again_though_a_broker_dies_in_each_change(cluster, step, victim):
    async def with_a_death(change):
        struck = trio.Event()
        cluster.trace.listeners[step].append(strike := lambda *_: struck.set())
        await change
        with trio.move_on_after(3):  # a shrinking has no learner
            await struck.wait()
        cluster.trace.listeners[step].remove(strike)
        machine = cluster[cluster.leader(writer.partition) or 1] if victim == "leader" else cluster.members[-1]
        machine.cut_power()
        await trio.sleep(1.5)
        machine.start()
        await at_rest(cluster)

    async with writing(cluster) as writer, writer.load(pause_s=0.5):
        for count in (2, 3):
            cluster.add().start()
            await cluster.until(lambda count=count: len(catalog_of(cluster).brokers) == count)
            await with_a_death(writer.log.alter_topic("t", replicas=count))
            assert len(cluster.replicas(writer.partition)) == count
            assert len(cluster.referee.ledgers[GROUPS].configuration.voters) == (1 if count == 2 else 3)
        for count, broker in ((2, 1), (1, 2)):
            await with_a_death(writer.log.alter_topic("t", replicas=count))
            await with_a_death(send_request(writer.log, RemoveBroker(broker)))
        assert cluster.brokers == [3]


@simulated(raft=CALM)
async def test_rebalance_outlives_its_controller_and_forgets_transfers(cluster):
    async with cluster.client() as log:
        await log.create_topic("t", partitions=4)
        await log.transfer_leader("t", 0, to=2)
        [undone] = (await send_request(log, Rebalance(dry_run=True))).moves
        assert (undone.source, undone.target) == ([2, 1, 3], [1, 2, 3])
        cluster.add().start()
        await at_rest(cluster)
        before = catalog_of(cluster).revision
        assert (await send_request(log, Rebalance(dry_run=True))).moves and catalog_of(cluster).revision == before
        with patch("quorumlog.broker.catalog.layout.MAX_MOVES", 1):
            await send_request(log, Rebalance())
            assert sum(bool(it.queued) for _, it in catalog_of(cluster).placements()) == 2
            controller = cluster[cluster.leader(CATALOG)]
            controller.kill()
            await trio.sleep(2)
            controller.start()
            await at_rest(cluster)
        await cluster.until(lambda: {cluster.leader(cluster.partition_id("t", n)) for n in range(4)} == {1, 2, 3, 4})
        assert set(Counter(n for it in (await log.status()).partitions for n in it.replicas).values()) == {3}
        assert (await send_request(log, Rebalance())).moves == []


@simulated(brokers=4, raft=CALM)
async def test_removal_that_is_held_up_says_why_and_can_be_cancelled(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        cluster[4].kill()
        await send_request(log, RemoveBroker(3))
        await trio.sleep(1)
        left = await send_request(log, ListMoves())
        assert [(it.target, it.obstacle) for it in left.moves if it.topic] == [([1, 2, 4], "broker 4 is down")]
        await send_request(log, CancelMoves())
        cluster[4].start()
        await at_rest(cluster)
        assert cluster.brokers == [1, 2, 3, 4] and list(cluster.replicas(cluster.partition_id("t"))) == [1, 2, 3]


@simulated(raft=CALM)
async def test_dead_broker_is_removed_and_refused_and_its_replicas_go_to_the_next_to_join(cluster):
    async with writing(cluster) as writer:
        await writer.write()
        with pytest.raises(Rejected, match="topic alter t --replicas 2"):
            await send_request(writer.log, RemoveBroker(3))
        cluster[3].kill()
        await trio.sleep(1)
        await send_request(writer.log, RemoveBroker(3))
        await cluster.until(lambda: list(catalog_of(cluster).brokers) == [1, 2])
        cluster[3].start()
        await cluster.until(lambda: not cluster[3].up)
        assert cluster.trace.counts["removed broker refused"] == 1
        cluster.add().start()
        await cluster.until(lambda: list(cluster.replicas(writer.partition)) == [1, 2, 4])


@simulated(brokers=2, raft=CALM)
async def test_broker_that_is_on_its_way_out_is_no_guide_to_one_that_joins(cluster):
    with patch.object(Node, "stop", lambda _: trio.sleep(5)):
        async with cluster.client() as log:
            await send_request(log, RemoveBroker(1))
        await cluster.until(lambda: cluster[1].removed)
        cluster.add().start()
        await cluster.until(lambda: list(catalog_of(cluster).brokers) == [2, 3], within_s=4)


@simulated(brokers=1, raft=CALM)
async def test_running_clients_pick_up_added_partitions(cluster):
    keys = [b"k%d" % n for n in range(12)]
    async with (
        cluster.client() as admin,
        cluster.client() as log,
        log.producer((await admin.create_topic("t")).name) as producer,
    ):
        async with log.read("t", follow=True) as reader, log.consumer("t", group="g") as consumer:
            await producer.send(b"first")
            assert (await anext(consumer)).value == (await anext(reader)).value == b"first"
            await consumer.commit()
            assert (await admin.alter_topic("t", partitions=3)).partitions == 3
            await trio.sleep(3)
            for key in keys:
                await producer.send(key, key=key)
            await producer.flush()
            for source in (reader, consumer):
                got = [await anext(source) for _ in keys]
                assert {it.key: it.partition for it in got} == {key: partition_for_key(key, 3) for key in keys}
            await consumer.commit()
        await admin.alter_topic("t", partitions=4)
        await log.append("t", b"at once", partition=3)
        assert await values(admin, partition=3) == [b"at once"]


@simulated(
    brokers=2,
    raft=replace(CALM, max_append_bytes=5000, max_cache_bytes=0, recent_cache_bytes=0),
    constants=(("broker.process.node.MIB", 10_000 / 32),),  # the default is then 10,000 bytes a second
)
async def test_new_replica_catches_up_at_the_allowed_rate_and_finishes_under_a_load_above_it(cluster):
    async with writing(cluster, replicas=1) as writer:
        for _ in range(10):
            await writer.write(5000)
        began_s = cluster.now_s
        await writer.log.alter_topic("t", replicas=2)
        async with writer.load(5000, pause_s=0.1):
            await cluster.until(lambda: len(cluster.referee.ledgers[writer.partition].configuration.voters) == 2)
        assert 3.5 < cluster.now_s - began_s < 8


@simulated(brokers=1, raft=CALM)
async def test_deletion_that_hangs_holds_up_no_creation(cluster):
    async with cluster.client(timeout=5) as log:
        await log.create_topic("old")
        with patch.object(Storage, "retire_replicas", lambda *_: trio.sleep_forever()):
            await log.delete_topic("old")
            await log.create_topic("t")
            await log.append("t", b"made")
        assert await values(log) == [b"made"]
