"""Kafka's batches in a partition: what native readers, validators and indexes make of them."""

import os
from datetime import UTC, datetime
from unittest.mock import patch

import pytest
import trio

from quorumlog import Unavailable, ValidationResult
from quorumlog.protocol.batch import FOLLOWS_FLAG, Kind, MissingExtra, body_of, envelope_for
from quorumlog.protocol.replies import Appended, Code
from quorumlog.protocol.requests import Append, Fetch
from tests.protocol.kafka_batches import TIME_MS, batch, raw_batch, record
from tests.simulation.cluster import simulated


async def ask(cluster, request):
    leader = await cluster.until(lambda: cluster.leader(request.partition))
    replies = []
    (await cluster[leader].node.gateway.admit(None)).route(request, replies.append)
    return (await cluster.until(lambda: replies))[0]


async def produce(cluster, data, flags=0):
    envelope = envelope_for(data)
    envelope.flags = flags
    return await ask(cluster, Append(cluster.partition_id("t"), envelope.wrap(data)))


@simulated(brokers=3)
async def test_native_readers_follow_seek_and_read_keys(cluster):
    async with cluster.client() as log:
        await log.create_topic("t", index_keys=True)
        keyed = b"".join(record(n, b"%d" % n, b"k%d" % (n % 2), delta_ms=1000 * n) for n in range(3))
        large = b"x" * 100_000
        async with log.read("t", follow=True, limit=4) as following, trio.open_nursery() as tasks:

            async def write():
                await trio.sleep(1)
                await produce(cluster, raw_batch(keyed, 3, codec="gzip"))
                await trio.sleep(1)
                await produce(cluster, raw_batch(record(0, large, b"k1"), 1, codec="zstd"))

            tasks.start_soon(write)
            assert [it.value async for it in following] == [b"0", b"1", b"2", large]
        assert [it.position async for it in log.read("t", key="k1")] == [1, 3]
        since = datetime.fromtimestamp(TIME_MS / 1000 + 1.5, UTC)
        assert [it.position async for it in log.read("t", start=since)] == [2, 3]
        assert (await log.append("t", b"next", key="k0", expected_version=2)).position == 4


@simulated(brokers=1)
async def test_fetch_of_batches_that_shrank_stays_within_its_limit(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        sent = [batch(b"%d" % n + os.urandom(1000) * 100, codec="zstd") for n in range(5)]
        for data in sent:
            await produce(cluster, data)
        partition = cluster.partition_id("t")
        assert len((await ask(cluster, Fetch(partition, 0, 150_000))).batches) == 2
        assert [
            body_of(it) for it in (await ask(cluster, Fetch(partition, 0, 150_000, as_stored=True))).batches
        ] == sent


def by_value(checked):
    verdicts = {b"bad": ValidationResult.error("no good"), b"skip": ValidationResult.SKIP}
    return verdicts.get(checked.records()[0].value, ValidationResult.OK)


@simulated(brokers=3, validator=by_value)
async def test_rejection_uses_no_sequence_and_a_repeat_outlives_the_leader(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        refused = await produce(cluster, batch(b"bad", producer=(7, 0, 0)))
        assert (refused.code, refused.message) == (Code.REJECTED, "no good")
        assert await produce(cluster, batch(b"skip", producer=(7, 0, 0))) == Appended(Kind.SKIPPED, 0)
        assert await produce(cluster, batch(b"a", producer=(7, 0, 1))) == Appended(Kind.RECORDS, 0)
        cluster[cluster.leader(cluster.partition_id("t"))].cut_power()
        await log.append("t", b"b")
        assert await produce(cluster, batch(b"a", producer=(7, 0, 1))) == Appended(Kind.RECORDS, 0)
        assert [it.value async for it in log.read("t")] == [b"a", b"b"]


@simulated(brokers=1)
async def test_unknown_producer_begins_anywhere_on_a_retry_unless_its_earlier_batch_may_be_missing(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        await log.append("t", b"first")
        assert (await produce(cluster, batch(b"a", producer=(7, 0, 5)), FOLLOWS_FLAG)).code is Code.SEQUENCE_GAP
        assert (await produce(cluster, batch(b"a", producer=(7, 0, 5)))).code is Code.UNAVAILABLE
        assert await produce(cluster, batch(b"a", producer=(7, 0, 5))) == Appended(Kind.RECORDS, 1)


@simulated(brokers=1)
async def test_new_producers_later_batches_do_not_pass_its_first_on_other_connections(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        await log.append("t", b"before")
        sent = [batch(b"%d" % n, producer=(7, 0, n)) for n in range(3)]
        for early in sent[1:]:
            assert (await produce(cluster, early)).code is Code.UNAVAILABLE
        assert [(await produce(cluster, data)).position for data in sent] == [1, 2, 3]


@simulated(brokers=1)
async def test_broker_without_the_extra_names_it_and_loses_nothing(cluster):
    async with cluster.client(timeout=2) as log:
        await log.create_topic("t")
        await produce(cluster, batch(b"kept"))
        with patch("quorumlog.protocol.batch.kafka_records", side_effect=MissingExtra("install the extra")):
            assert (await produce(cluster, batch(b"refused"))).message == "install the extra"
            assert len((await ask(cluster, Fetch(cluster.partition_id("t"), 0, 1, as_stored=True))).batches) == 1
            with pytest.raises(Unavailable, match="install the extra"):
                [it async for it in log.read("t")]
        assert [it.value async for it in log.read("t")] == [b"kept"]
