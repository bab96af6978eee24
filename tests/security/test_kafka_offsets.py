"""OffsetFetch and OffsetCommit, against the simulated cluster."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import trio

from quorumlog.gateway.kafka.commits import offset_commit, offset_fetch
from quorumlog.gateway.kafka.errors import KafkaError
from quorumlog.gateway.kafka.session import KafkaService, KafkaSession
from quorumlog.gateway.kafka.wire import RequestReader
from quorumlog.protocol.limits import MIB
from quorumlog.runtime.budget import Budget
from tests.kafka.raw import frame
from tests.simulation.cluster import simulated


@asynccontextmanager
async def kafka_at(cluster, rig, token, via):
    async def call(handler, name, version, **fields):
        (reader := RequestReader(frame(name, version, group_id="billing", **fields)[4:])).header()
        return await handler(session, reader.body(name, version), version)

    async def fetch(*names):
        wanted = [{"name": name, "partition_indexes": [0]} for name in names] or None
        response = await call(offset_fetch, "OffsetFetch", 5, topics=wanted)
        partitions = [it for topic in response["topics"] for it in topic["partitions"]]
        return response["error_code"], [(it["committed_offset"], it["error_code"]) for it in partitions]

    async def commit(name, offset):
        wanted = [{"name": name, "partitions": [{"partition_index": 0, "committed_offset": offset}]}]
        return (await call(offset_commit, "OffsetCommit", 7, topics=wanted))["topics"][0]["partitions"][0]["error_code"]

    clock = SimpleNamespace(now=trio.current_time, sleep=trio.sleep)
    session = KafkaSession(KafkaService(via, None, None, SimpleNamespace(budget=Budget(512 * MIB)), clock, None))
    async with rig.asking(cluster, token, via) as session._call:
        yield SimpleNamespace(fetch=fetch, commit=commit)


@simulated()
async def test_no_failure_looks_like_a_group_without_offsets(cluster, rig):
    await rig.entrance(cluster, "leader")
    async with kafka_at(cluster, rig, "reader", 1) as kafka:
        assert await kafka.fetch("payroll") == (KafkaError.NONE, [(-1, KafkaError.TOPIC_AUTHORIZATION_FAILED)])
        assert await kafka.commit("orders", 1) is KafkaError.NONE
        assert await kafka.fetch("orders") == await kafka.fetch() == (KafkaError.NONE, [(1, KafkaError.NONE)])
        cluster[2].kill()
        cluster[3].kill()
        loading = KafkaError.COORDINATOR_LOAD_IN_PROGRESS
        assert await kafka.fetch("orders") == await kafka.fetch() == (loading, [(-1, loading)])
        assert await kafka.commit("orders", -2) is KafkaError.COORDINATOR_NOT_AVAILABLE


@simulated()
async def test_commit_of_earliest_or_latest_resets_the_group(cluster, rig):
    await rig.entrance(cluster, "leader")
    async with kafka_at(cluster, rig, "reader", 1) as kafka:
        for offset, position in ((-1, 1), (-2, 0)):
            assert await kafka.commit("orders", offset) is KafkaError.NONE
            assert await kafka.fetch("orders") == (KafkaError.NONE, [(position, KafkaError.NONE)])
        assert await kafka.commit("orders", -3) is KafkaError.OFFSET_OUT_OF_RANGE
