"""A leader whose disk hangs while it has nothing to write must still make way for a majority that works."""

from random import Random

import pytest
import trio

from quorumlog.partitions.raft.settings import RaftSettings
from tests.simulation.cluster import simulated


@pytest.mark.parametrize("retention_bytes", [None, 1024], ids=["entries", "snapshot"])
@simulated(brokers=5, raft=RaftSettings(election_timeout_s=0.4, heartbeat_interval_s=0.1, max_cache_bytes=0))
async def test_leader_that_cannot_read_what_its_majority_lacks_resigns(cluster, retention_bytes):
    async with cluster.client() as log:
        await log.create_topic("t", replicas=5, segment_bytes=1024, retention_bytes=retention_bytes)
        await log.append("t", b"first")
        partition = cluster.partition_id("t")
        leader = cluster.leader(partition)
        _, dying, *behind = (broker for broker in cluster.brokers if broker != leader)
        for broker in behind:
            cluster[broker].kill()
        for number in range(8):
            await log.append("t", Random(number).randbytes(600))
        await trio.sleep(3)
        assert bool(cluster.replicas(partition)[leader].machine.start_position) == bool(retention_bytes)

        cluster[leader].disk_latency_s = 1e9
        for broker in behind:
            cluster[broker].start()
        await cluster.until(lambda: cluster[leader].node.cluster_view.alive() == cluster.brokers)
        await trio.sleep(0.2)
        cluster[dying].kill()

        await cluster.until(lambda: cluster.leader(partition) not in (None, leader), within_s=10)
        assert (await log.append("t", b"last")).position == 9
