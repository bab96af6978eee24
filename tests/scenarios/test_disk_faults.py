"""One replica's disk hangs or fails at a bad moment, on the simulated cluster."""

import pytest
import trio

from quorumlog.partitions.raft.settings import RaftSettings
from tests.simulation.cluster import simulated


@pytest.mark.parametrize("only", [None, 1], ids=["any broker", "that broker alone"])
@simulated()
async def test_read_that_hangs_on_one_disk_is_served_from_another(cluster, only):
    async with cluster.client(only=only) as log:
        await log.create_topic("t")
        await log.append("t", b"old")
        partition = cluster.partition_id("t")
        await cluster.until(lambda: not cluster.replicas(partition)[1].raft.log.cached)
        assert cluster.leader(partition) == 1

        cluster[1].disk_latency_s = 1e9
        await log.append("t", b"new")  # the other two disks commit it
        assert [record.value async for record in log.read("t")] == [b"old", b"new"]


@pytest.mark.parametrize("nth", range(1, 21))
@simulated(raft=RaftSettings(election_timeout_s=0.2, heartbeat_interval_s=0.05))
async def test_follower_that_crashes_within_a_snapshot_install_rejoins_the_same_leader(cluster, nth):
    follower = cluster[3]
    async with cluster.client() as log:
        await log.create_topic("t", retention_bytes=1, segment_bytes=1024)
        partition = cluster.partition_id("t")
        await log.append("t", b"first")
        leader = cluster.replicas(partition)[1].raft
        await cluster.until(lambda: 3 in cluster.replicas(partition))
        await log.append("t", b"acknowledged, and not known to have committed")
        while min(appender.match_index for appender in leader.leading.appenders.values()) < leader.log.last_index:
            await trio.sleep(0.0001)
        acknowledged_index = leader.log.last_index
        with cluster.isolating(3):
            await cluster.until(lambda: 3 not in cluster[1].node.cluster_view.alive())
            while leader.log.start_index <= acknowledged_index:
                await log.append("t", b"%400d" % leader.log.last_index)
        at_install = cluster.trace.listeners["snapshot install"]
        at_install.append(lambda *_: follower.crash_in_job(nth, follower.cut_power))
        await cluster.until(lambda: not follower.up)
        at_install.clear()
        await cluster.start()
        await cluster.until(lambda: _commit_indexes(cluster, partition) == 3 * [leader.log.last_index])
        assert leader.leading


def _commit_indexes(cluster, partition):
    return [replica.raft.log.commit_index for replica in cluster.replicas(partition).values()]
