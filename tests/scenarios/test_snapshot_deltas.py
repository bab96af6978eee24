"""A partition with many sources keeps its older snapshots as deltas, on the simulated cluster."""

from unittest.mock import patch

import pytest
import trio

from quorumlog.partitions.records import thinning
from quorumlog.partitions.storage.formats import SNAPSHOT_DELTA
from quorumlog.protocol.features import Feature
from tests.simulation.cluster import simulated

from .damage import QUICK, files, flip, problems, read_own_copy, restart_all, value, verify

FEW = (("partitions.records.thinning._MIN_SOURCES", 1),)
SOURCES, RETENTION_BYTES = 24, 20 * 1024


def source(number):
    return f"{number % SOURCES:0100}"  # so a snapshot is a ninth of the retention


async def fill(cluster, log, count=48, **settings):
    await log.create_topic("t", segment_bytes=1024, **settings)
    for number in range(count):
        await log.append("t", value(number), source=source(number), sequence=number)
    await trio.sleep(2 * cluster.timeout_s)
    return cluster.partition_id("t")


def snapshots(machine, partition):
    """Their paths, oldest first, and whether each is a delta."""
    return {
        path: data.startswith(SNAPSHOT_DELTA.magic) for path, data in files(machine, partition, ".snapshot").items()
    }


async def assert_whole(cluster, log, count=48):
    findings = await verify(cluster)
    assert findings.notes == findings.uncompared == []
    for number in range(count - SOURCES, count):
        assert (await log.append("t", b"again", source=source(number), sequence=number)).duplicate


@pytest.mark.thorough
@simulated(raft=QUICK, constants=FEW)
async def test_snapshots_stay_small_beside_the_retention_and_a_follower_starts_from_a_delta(cluster):
    cluster[3].kill()
    async with cluster.client() as log:
        partition = await fill(cluster, log, 150, retention_bytes=RETENTION_BYTES, replicas=3)
        leader = cluster[cluster.leader(partition)]
        *older, second, newest = snapshots(leader, partition).values()
        assert all(older)
        assert not second
        assert not newest
        assert sum(map(len, files(leader, partition, ".snapshot").values())) < 0.6 * RETENTION_BYTES
        cluster[3].start()
        await cluster.until(lambda: getattr(cluster.replicas(partition).get(3), "machine", None))
        await cluster.until(lambda: cluster.replicas(partition)[3].machine.end_position == 150)
        await restart_all(cluster)
        await assert_whole(cluster, log, 150)


@pytest.mark.thorough
@pytest.mark.parametrize("places", [[0], [4], [-3], [-2], [-1], [-2, -1]])
@simulated(raft=QUICK, constants=FEW)
async def test_damage_anywhere_in_a_chain_is_repaired_and_no_record_is_dropped(cluster, places):
    async with cluster.client() as log:
        partition = await fill(cluster, log, 100, retention_bytes=RETENTION_BYTES)
        records = await read_own_copy(cluster, 2)
        cluster[2].kill()
        paths = list(snapshots(cluster[2], partition))
        for place in places:
            flip(cluster[2], paths[place], 60)
        cluster[2].start()
        await cluster.until(lambda: cluster[2].node and cluster[2].node.disk_maintenance.counters.scrub_passes)
        assert not problems(cluster[2], "damage")
        assert await read_own_copy(cluster, 2) == records
        await assert_whole(cluster, log, 100)


@simulated(brokers=1, raft=QUICK, constants=FEW)
async def test_long_chain_is_broken_by_a_whole_snapshot(cluster):
    with patch("quorumlog.partitions.records.thinning._LOG_PER_SNAPSHOT", 2):
        async with cluster.client() as log:
            partition = await fill(cluster, log)
    kinds = "".join("d" if delta else "W" for delta in snapshots(cluster[1], partition).values())
    assert "ddWdd" in kinds
    assert "d" * 5 not in kinds


@simulated(brokers=1, raft=QUICK, constants=FEW)
async def test_no_delta_is_stored_until_the_feature_is_on(cluster):
    with patch("quorumlog.partitions.records.thinning.Feature") as feature:
        feature.SNAPSHOT_DELTAS = f"not {Feature.SNAPSHOT_DELTAS}"
        async with cluster.client() as log:
            partition = await fill(cluster, log, 20)
    assert not any(snapshots(cluster[1], partition).values())


@simulated(brokers=1, raft=QUICK, constants=FEW)
async def test_snapshot_that_hangs_ties_up_one_thread_and_not_the_brokers_turn(cluster):
    async with cluster.client() as log:
        partition = await fill(cluster, log, 1)
        host, hung = cluster.replicas(partition)[1].host, []
        submit = host.disk.submit

        def hang_deltas(job, done):
            if getattr(job, "func", None) is thinning._delta:
                hung.append((job, done))
            else:
                submit(job, done)

        with patch.object(host.disk, "submit", hang_deltas):
            for number in range(1, 20):
                await log.append("t", value(number), source=source(number), sequence=number)
            await trio.sleep(20 * cluster.timeout_s)
        assert len(hung) == 1
        with trio.fail_after(cluster.timeout_s):
            async with host.cuts:
                submit(*hung[0])
        await cluster.until(lambda: any(snapshots(cluster[1], partition).values()))


@pytest.mark.thorough
@simulated(brokers=1, raft=QUICK, constants=FEW)
async def test_lone_replica_that_loses_every_whole_snapshot_waits_until_one_is_put_back(cluster):
    async with cluster.client() as log:
        partition = await fill(cluster, log, 100, retention_bytes=RETENTION_BYTES)
        cluster[1].kill()
        paths = list(snapshots(cluster[1], partition))[-2:]
        for path in paths:
            flip(cluster[1], path, 60)
        cluster[1].start()
        await trio.sleep(20 * cluster.timeout_s)
        assert not cluster.replicas(partition)
        flip(cluster[1], paths[0], 60)
        await cluster.until(lambda: cluster.replicas(partition))
        await assert_whole(cluster, log, 100)
