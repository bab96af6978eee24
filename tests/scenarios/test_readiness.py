"""When a broker says that the next one may be taken down, on the simulated cluster."""

import pytest
import trio

from quorumlog.client.internal import send_request
from quorumlog.protocol.requests import Rebalance, RemoveBroker
from tests.scenarios.failures.support import CALM
from tests.simulation.cluster import simulated
from tests.simulation.faults import wipes

from .changes import at_rest, catalog_of


def objection(cluster, broker):
    node = cluster[broker].node
    return node.readiness.objection() if node else "starting"


async def ready(cluster, *brokers):
    await cluster.until(lambda: not any(objection(cluster, broker) for broker in brokers))


async def objections(cluster, broker, seconds):
    seen = set()
    for _ in range(10 * seconds):
        seen.add(objection(cluster, broker))
        await trio.sleep(0.1)
    return seen


@simulated()
async def test_restarted_broker_is_ready_only_with_all_that_it_missed_on_its_disk(cluster):
    async with cluster.client() as log:
        await log.create_topic("t", partitions=3)
        await ready(cluster, 1, 2, 3)
        cluster[3].kill()
        await log.reset_group("g", "t", to="earliest")
        for n in range(30):
            await log.append("t", b"%d" % n, partition=n % 3)
        missed = {it.id: it.raft.log.commit_index for n in (1, 2) for it in led_by(cluster, n)}
        assert len(missed) == 5
        cluster[3].disk_latency_s = 0.2
        cluster[3].start()
        await ready(cluster, 3)
        assert all(cluster.replicas(it)[3].raft.log.durable_index >= index for it, index in missed.items())


def led_by(cluster, broker):
    return [replica for replica in cluster[broker].node.registry.running() if replica.raft.leading]


@simulated()
async def test_broker_that_comes_back_cut_off_is_never_ready(cluster):
    cluster[3].kill()
    with cluster.isolating(3):
        cluster[3].start()
        assert None not in await objections(cluster, 3, 10)
        assert "needs a majority of the brokers" in objection(cluster, 3)
    await ready(cluster, 3)


@simulated()
async def test_broker_that_cannot_reach_one_leader_is_not_ready(cluster):
    async with cluster.client() as log:
        await log.create_topic("t", partitions=3)
        await log.append("t", b"x", partition=1)
    assert cluster.leader(cluster.partition_id("t", 1)) == 2
    cluster[3].kill()
    with cluster.network.cutting([2], [3]):
        await trio.sleep(3)
        cluster[3].start()
        assert None not in await objections(cluster, 3, 10)
        assert "of 5 replicas: 1 not caught up" in objection(cluster, 3)


@simulated()
async def test_deaths_and_new_topics_leave_the_others_ready(cluster):
    await ready(cluster, 1, 2, 3)
    async with cluster.client() as log, trio.open_nursery() as tasks:
        tasks.start_soon(lambda: log.create_topic("t", partitions=3))
        for _ in range(100):
            assert objection(cluster, 2) is None
            await trio.sleep(0.001)
    for victim in (1, 3):
        cluster[victim].kill()
        assert await objections(cluster, 2, 4) == {None}


@simulated()
async def test_bare_majority_is_ready_after_a_cold_start_though_some_partitions_stay_down(cluster):
    async with cluster.client() as log:
        await log.create_topic("pairs", partitions=3, replicas=2)
        await log.append("pairs", b"x")
    for machine in cluster.machines:
        machine.cut_power()
    cluster[1].start()
    cluster[2].start()
    await ready(cluster, 1, 2)
    assert None in [cluster.leader(cluster.partition_id("pairs", n)) for n in range(3)]


@simulated()
async def test_broker_that_was_cut_off_between_probes_proves_itself_again(cluster):
    async with cluster.client(only=1) as log:
        await log.create_topic("t")
        await ready(cluster, 3)
        with cluster.isolating(3):
            await cluster.until(lambda: cluster[3].node.cluster_view.alive() == [3])
            await log.append("t", b"missed")
            cluster[3].disk_latency_s = 0.5
        await cluster.until(lambda: cluster[3].node.cluster_view.alive() == [1, 2, 3])
        assert objection(cluster, 3)
        await ready(cluster, 3)
        assert cluster.replicas(cluster.partition_id("t"))[3].machine.state.end_position == 1


@simulated()
async def test_broker_whose_disk_hangs_stops_being_ready(cluster):
    async with cluster.client(only=1) as log:
        await log.create_topic("t")
        await log.append("t", b"first")
        await ready(cluster, 1, 2, 3)
        cluster[3].disk_latency_s = 1e9
        await log.append("t", b"second")
        assert "hung on the disk" in await cluster.until(lambda: objection(cluster, 3))
        assert objection(cluster, 1) is objection(cluster, 2) is None


@pytest.mark.parametrize("sign", ["probe", pytest.param("status", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("lost", ["disk", pytest.param("directory", marks=pytest.mark.thorough)])
@simulated(raft=CALM)
async def test_broker_that_lost_its_files_is_ready_only_once_another_can_go(cluster, lost, sign):
    async with cluster.client() as log:
        await log.create_topic("t")
        await log.append("t", b"before")
        cluster[3].kill()
        if lost == "disk":
            wipes.lose_disk(cluster, cluster[3])
        else:
            wipes.lose_directory(cluster, cluster[3], cluster.partition_id("t"))
        cluster[3].start()
        cluster[2].disk_latency_s = 1.0
        if sign == "probe":
            await ready(cluster, 3)
        else:
            while any(problem.severity != "notice" for problem in (await log.status()).problems):
                await trio.sleep(0.05)
        cluster[2].cut_power()
        await log.append("t", b"after")
        await log.create_topic("u", replicas=2)
        await log.reset_group("g", "t", to="latest")


@pytest.mark.thorough
@simulated(raft=CALM)
async def test_brokers_stay_ready_while_one_joins_takes_its_share_and_leaves(cluster):
    async def watch(broker):
        while cluster[broker].up and broker in catalog_of(cluster).brokers:
            if objection(cluster, broker):
                await cluster.until(lambda: not objection(cluster, broker), within_s=0.5)  # as a probe waits
            await trio.sleep(0.02)

    async with cluster.client() as log, trio.open_nursery() as tasks:
        await log.create_topic("t", partitions=4)
        await ready(cluster, 1, 2, 3)
        for broker in (1, 2, 3):
            tasks.start_soon(watch, broker)
        cluster.add().start()
        await ready(cluster, 4)
        tasks.start_soon(watch, 4)
        for change in Rebalance(), RemoveBroker(4):
            await send_request(log, change)
            await at_rest(cluster)
        tasks.cancel_scope.cancel()
