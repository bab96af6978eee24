"""What a broker does when others are behind, hung or gone, on the simulated cluster."""

import pytest
import trio

from quorumlog import OutcomeUnknown, Unavailable
from quorumlog.protocol.ids import CATALOG
from tests.simulation.cluster import simulated


@simulated()
async def test_broker_that_missed_the_end_of_a_retention_trims_nothing(cluster):
    async with cluster.client() as log:
        await log.create_topic("t", replicas=1, retention_ms=20_000)
        await log.append("t", b"kept")
        holder = cluster.leader(cluster.partition_id("t"))
        with cluster.isolating(holder):
            await log.alter_topic("t", retention_ms=0)
            await trio.sleep(60)
        await trio.sleep(10)
        assert [record.value async for record in log.read("t")] == [b"kept"]


@simulated()
async def test_leader_whose_followers_disks_hang_holds_no_request_for_ever(cluster):
    async with cluster.client(timeout=8) as log:
        await log.create_topic("t")
        await log.append("t", b"first")
        partition = cluster.partition_id("t")
        leader = cluster.leader(partition)
        await trio.sleep(1)
        for broker in set(cluster.brokers) - {leader}:
            cluster[broker].hangs_s = [40] * 2
        with pytest.raises(OutcomeUnknown, match="has committed nothing"):
            await log.append("t", b"second")
        assert cluster.leader(partition) == leader
        await trio.sleep(100)
        await log.append("t", b"third")
        assert [record.value async for record in log.read("t")] == [b"first", b"second", b"third"]


@simulated()
async def test_appends_and_status_go_on_while_the_catalog_has_no_leader(cluster):
    async with cluster.client(only=1, timeout=5) as log:
        await log.create_topic("t", partitions=3, replicas=1)
        await log.positions("t")
        [number] = [n for n in range(3) if cluster.leader(cluster.partition_id("t", n)) == 1]
        cluster[2].kill()
        cluster[3].cut_power()
        await cluster.until(lambda: cluster.leader(CATALOG) is None)
        await log.append("t", b"x", partition=number)
        assert [record.value async for record in log.read("t", partition=number)] == [b"x"]
        assert (await log.status()).controller is None
        with pytest.raises(Unavailable, match="majority"):
            await log.create_topic("other")
