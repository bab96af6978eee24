"""A cluster grows from one broker to three. The first loses its disk, and starts with its old flags."""

import pytest
import trio

from quorumlog import QuorumlogError
from tests.simulation.cluster import simulated
from tests.simulation.faults import wipes


async def grow_and_wipe(cluster):
    usual = cluster[1].settings
    cluster.add()
    cluster.add()
    await cluster.start()
    await trio.sleep(2)
    wipes.lose_disk(cluster, cluster[1])
    cluster[1].settings = usual
    return cluster[2].node.welcome.cluster_id


@pytest.mark.parametrize("silent_s", [0.3, 1.1, 1.7, 2.2])
@simulated(brokers=1)
async def test_founder_whose_machine_was_silent_is_called_in_time(cluster, silent_s):
    cluster_id = await grow_and_wipe(cluster)
    with cluster.isolating(1):
        await trio.sleep(3 + silent_s)
        cluster[1].start()
        await trio.sleep(0.5)
    assert (await cluster.until(lambda: cluster[1].node)).welcome.cluster_id == cluster_id


@simulated(brokers=1)
async def test_founder_joins_peers_that_were_paused_for_a_moment(cluster):
    cluster_id = await grow_and_wipe(cluster)
    with cluster[2].process.pausing(), cluster[3].process.pausing():
        cluster[1].start()
        await trio.sleep(2)
    assert (await cluster.until(lambda: cluster[1].node)).welcome.cluster_id == cluster_id


@simulated(brokers=1, refereed=False)
async def test_founder_that_nobody_called_in_time_takes_no_write_from_the_first_call_on(cluster):
    async def check_refusal(log):
        for write in (lambda: log.append("t", b"refused"), lambda: log.create_topic("u")):
            with pytest.raises(QuorumlogError, match=r"takes no writes.* --join"):
                await write()
        assert [record.value async for record in log.read("t")] == [b"taken"]
        assert [it.kind for it in (await log.status()).problems] == ["second_cluster"]

    cluster_id = await grow_and_wipe(cluster)
    async with cluster.client(only=1, timeout=5) as log:
        with cluster.isolating(1):
            cluster[1].start()
            await log.create_topic("t")
            await log.append("t", b"taken")
        await trio.sleep(2)
        await check_refusal(log)
        with cluster.isolating(1):
            cluster[1].cut_power()
            cluster[1].start()
            await check_refusal(log)
    wipes.lose_disk(cluster, cluster[1])
    cluster.point_at_others(cluster[1])
    await cluster.start()
    assert (cluster[1].node.welcome.cluster_id, cluster[1].node.second_cluster.objection) == (cluster_id, None)
