"""One replica's disk hangs or fails at a bad moment, on the simulated cluster."""

import pytest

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
