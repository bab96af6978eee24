"""A backup that is restored onto one broker gets its replicas back as the cluster grows."""

import pytest
import trio

from quorumlog import Source
from tests.end_to_end.blocking import back_up, restore
from tests.simulation.cluster import Shape, SimulatedCluster


@pytest.mark.thorough
@pytest.mark.parametrize("brokers", [1, 2])
def test_restored_topics_grow_to_three_replicas_and_outlast_the_first_broker(tmp_path, brokers):
    async def contents(log):
        return [[it async for it in log.read(topic, partition=0)] for topic in ("trimmed", "keyed")]

    async def original(cluster):
        await cluster.start()
        async with cluster.client() as log:
            await log.create_topic("trimmed", retention_bytes=4096, segment_bytes=1024)
            await log.create_topic("keyed", index_keys=True)
            for n in range(40):
                await log.append("trimmed", cluster.random_for(n).randbytes(400))
            await log.append("keyed", b"v", key="k", source="s", sequence=5)
            await log.reset_group("g", "keyed", to="latest")
            await trio.sleep(5)
            await log.alter_topic("trimmed", retention_bytes=0)
            await back_up(log, tmp_path)
            return await contents(log)

    async def replacement(cluster):
        await cluster.start()
        async with cluster.client() as log:
            await restore(log, tmp_path)
            while len(cluster.machines) < 3:
                cluster.add()
                await cluster.start()
            await trio.sleep(10)
            status = await log.status()
            assert {it.topic: len(it.in_sync) for it in status.partitions} == {"trimmed": 3, "keyed": 3}
            assert status.problems == []
        cluster[1].kill()
        async with cluster.client() as log:
            assert await log.sources("keyed") == [Source("s", 0, 5)]
            assert (await log.describe_group("g")).partitions[0].position == 1
            assert [it.value async for it in log.read("keyed", key="k")] == [b"v"]
            return await contents(log)

    saved = SimulatedCluster(Shape()).run(original)
    assert saved[0][0].position > 0
    # The referee takes every log to begin at position 0, and a restored one may not.
    assert SimulatedCluster(Shape(brokers=brokers, refereed=False)).run(replacement) == saved
