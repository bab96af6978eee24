"""A broker's metrics say what has happened, on the simulated cluster."""

import trio

from quorumlog.broker.monitoring.metrics import samples_of
from quorumlog.client.internal import send_request
from quorumlog.gateway.monitoring.metrics import Metric
from quorumlog.protocol.cluster import Problem
from quorumlog.protocol.requests import RemoveBroker
from quorumlog.runtime.metrics import METRICS
from tests.simulation.cluster import simulated

from .damage import QUICK, fill, flip_record, read


def values(cluster, broker, metric):
    return {labels: value for each, labels, value in samples_of(cluster[broker].node.metric_sources) if each is metric}


@simulated()
async def test_traffic_and_lag_are_counted(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        await log.append("t", b"first")
        await log.reset_group("g", "t", to="latest")
        await cluster.until(lambda: set(values(cluster, 1, Metric.REPLICA_LAG_ENTRIES).values()) == {0})
        cluster[3].kill()
        counts, total_s = METRICS.commits.read()
        cluster[1].disk_latency_s = cluster[2].disk_latency_s = 0.05
        for n in range(4):
            await log.append_batch("t", [cluster.random_for(f"{n} {m}").randbytes(500) for m in range(2)])
        later_counts, later_total_s = METRICS.commits.read()
        assert sum(later_counts) - sum(counts) == 4
        assert 0.005 < (later_total_s - total_s) / 4 < 0.5
        assert len([record async for record in log.read("t")]) == 9

    assert values(cluster, 1, Metric.PARTITION_RECORDS_TOTAL) == {("t", "0"): 9}
    for metric in (
        Metric.PARTITION_WRITTEN_BYTES_TOTAL,
        Metric.PARTITION_READ_BYTES_TOTAL,
        Metric.PARTITION_SIZE_BYTES,
    ):
        assert 4000 < values(cluster, 1, metric)["t", "0"] < 6000
    assert values(cluster, 1, Metric.REPLICA_LAG_ENTRIES) == {("t", "0", "2"): 0, ("t", "0", "3"): 4}
    assert [values(cluster, n, Metric.GROUP_LAG_RECORDS) for n in (1, 2)] == [{("g", "t", "0"): 8}, {}]
    assert values(cluster, 1, Metric.UNDER_REPLICATED_PARTITIONS) == {(): 3}
    assert values(cluster, 2, Metric.BROKER_IN_TOUCH) == {("1",): 1, ("2",): 1, ("3",): 0}


@simulated()
async def test_elections_outages_and_problems_are_counted(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
    await trio.sleep(3)
    won = METRICS.elections_won
    cluster[1].kill()
    await trio.sleep(3)
    assert METRICS.elections_won - won == 3
    assert values(cluster, 3, Metric.LEADERLESS_PARTITIONS) == {(): 0}
    cluster[2].kill()
    await trio.sleep(3)
    assert values(cluster, 3, Metric.LEADERLESS_PARTITIONS) == {(): 3}
    cluster[3].node.problems.note("a", Problem("rot", "critical", "", ""))
    assert values(cluster, 3, Metric.PROBLEMS) == {("critical",): 1, ("warning",): 0, ("notice",): 0}


@simulated()
async def test_replicas_that_a_removed_broker_leaves_missing_are_counted(cluster):
    async with cluster.client(only=1) as log:
        await log.create_topic("t", partitions=2, replicas=3)
        cluster[3].kill()
        await trio.sleep(3)
        assert values(cluster, 1, Metric.SHORT_PARTITIONS) == {(): 0}
        await send_request(log, RemoveBroker(3))
        await cluster.until(lambda: len(cluster[1].node.catalog.brokers) == 2)
        assert values(cluster, 1, Metric.SHORT_PARTITIONS) == {(): 2}


@simulated(raft=QUICK)
async def test_damage_is_counted_though_it_has_been_repaired(cluster):
    async with cluster.client() as log:
        await fill(cluster, log)
        flip_record(cluster[1], cluster.partition_id("t"), 1)
        await cluster.until(lambda: values(cluster, 1, Metric.SCRUB_PASSES_TOTAL)[()], within_s=600)
        await read(log)
    for metric in Metric.DAMAGE_FOUND_TOTAL, Metric.DAMAGE_REPAIRED_TOTAL:
        assert [values(cluster, n, metric) for n in (1, 2)] == [{(): 1}, {(): 0}]
    assert values(cluster, 1, Metric.SCRUBBED_BYTES_TOTAL)[()] > 0
    assert values(cluster, 1, Metric.PROBLEMS)["critical",] == 0
