"""Brokers are put back from snapshots of their disks that were taken at different times, or before the cluster grew."""

import pytest
import trio

from tests.scenarios.failures.support import CALM
from tests.simulation.cluster import simulated
from tests.simulation.faults.rollbacks import Copy

from .changes import values
from .test_forced_recovery import recover


async def snapshots(cluster, log, gaps_s):
    """Of brokers 1, 2 and 3, under load. Also gives what was acknowledged before the last."""
    await log.create_topic("t")
    copies, written = [], []
    for machine, gap_s in zip(cluster.machines, gaps_s, strict=True):
        for _ in range(gap_s):
            written.append(b"%d" % len(written))
            await log.append("t", written[-1])
            await trio.sleep(1)
        copies.append(Copy(machine))
    await log.append("t", b"after the snapshots")
    await trio.sleep(3)
    return copies, written


@pytest.mark.thorough
@pytest.mark.parametrize("gaps_s", [(2, 0, 0), (2, 1, 1), (2, 3, 0), (2, 0, 3), (2, 3, 3)])
@pytest.mark.parametrize("pause_s", [0, 0.5, 10], ids=["all at once", "in quick turn", "one by one"])
@simulated(raft=CALM, refereed=False)
async def test_cluster_goes_on_from_its_latest_snapshot(cluster, gaps_s, pause_s):
    async with cluster.client() as log:
        copies, written = await snapshots(cluster, log, gaps_s)
    for copy, machine in zip(copies, cluster.machines, strict=True):
        copy.put_back(cluster)
        if pause_s:
            machine.start()
            await trio.sleep(pause_s)
    for machine in cluster.machines:
        machine.start()
    await trio.sleep(10)
    async with cluster.client() as log:
        await recover(log)
        await log.append("t", b"new")
        assert [it for it in await values(log) if it != b"after the snapshots"] == [*written, b"new"]


@simulated(raft=CALM, refereed=False)
async def test_records_taken_before_the_latest_snapshot_was_started_outlast_the_recovery(cluster):
    async with cluster.client() as log:
        copies, written = await snapshots(cluster, log, (2, 0, 3))
    for copy in copies:
        copy.put_back(cluster)
    cluster[1].start()
    cluster[2].start()
    async with cluster.client() as log:
        await log.create_topic("newer")
        await log.append("newer", b"acknowledged")
        await log.append("t", b"acknowledged")
        await trio.sleep(1)
    cluster[3].start()
    await trio.sleep(10)
    async with cluster.client() as log:
        await recover(log)
        assert await values(log) == [*written[:2], b"acknowledged"]
        assert [it.value async for it in log.read("newer")] == [b"acknowledged"]


@pytest.mark.parametrize("down_s", [3.3, pytest.param(0.5, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("end", [pytest.param("kill", marks=pytest.mark.thorough), "cut_power"])
@simulated(brokers=1, raft=CALM, refereed=False)
async def test_copy_from_when_the_broker_was_alone_takes_no_record_before_its_later_peers_can_call(
    cluster, end, down_s
):
    async with cluster.client() as log:
        await log.create_topic("t")
        await trio.sleep(1)
    copy = Copy(cluster[1])
    cluster.add()
    cluster.add()
    await cluster.start()
    await cluster.until(lambda: len(cluster.replicas(cluster.partition_id("t"))) == 3)
    await trio.sleep(3)
    getattr(cluster[1], end)()
    await trio.sleep(down_s)
    copy.put_back(cluster)
    cluster[1].start()
    await cluster.until(lambda: cluster[1].node)
    async with cluster.client(only=1) as log:
        await log.append("t", b"acknowledged")
    await trio.sleep(5)
    async with cluster.client() as log:
        assert await values(log) == [b"acknowledged"]
