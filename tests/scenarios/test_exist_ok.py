import pytest

from quorumlog import TopicExists
from tests.simulation.cluster import simulated

DIFFERENT = [
    ({"partitions": 1}, "partitions=2, not 1; that cannot be changed"),
    ({"partitions": 3}, "partitions=2, not 3; change it with alter_topic"),
    ({"replicas": 2}, "replicas=3, not 2"),
    ({"retention_ms": 0}, "retention_ms=5000, not 0"),
    ({"retention_bytes": 70_000}, "retention_bytes=None, not 70000"),
    ({"segment_bytes": 65536}, "not 65536"),
    ({"index_keys": True}, "index_keys=False, not True; that cannot be changed"),
]


@simulated(brokers=3)
async def test_exist_ok_refuses_a_setting_that_was_passed_and_differs(cluster):
    async with cluster.client() as log:
        topic = await log.create_topic("u", partitions=2, retention_ms=5000)
        for setting, message in DIFFERENT:
            with pytest.raises(TopicExists, match=message):
                await log.create_topic("u", exist_ok=True, **setting)
        same = {"partitions": 2, "replicas": 3, "retention_ms": 5000, "retention_bytes": 0, "index_keys": False}
        assert await log.create_topic("u", exist_ok=True, **same) == topic
        indexed = await log.create_topic("keys", partitions=2, index_keys=True)
        assert await log.create_topic("keys", exist_ok=True) == indexed
        with pytest.raises(TopicExists, match="index_keys=True, not False"):
            await log.create_topic("keys", exist_ok=True, index_keys=False)
