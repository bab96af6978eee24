"""A verdict falls on the records that earn it, whatever shares their batch."""

import pickle

import pytest
import trio

from quorumlog import Ack, Event, RecordRejected, Rejected, ValidationResult
from quorumlog.protocol.batch import FOLLOWS_FLAG, SEPARABLE, Kind, Sifted, envelope_for, pack_batch
from quorumlog.protocol.columns import Columns
from quorumlog.protocol.partitioner import partition_for_key
from quorumlog.protocol.replies import Appended, Code
from quorumlog.protocol.requests import Append
from tests.protocol.kafka_batches import raw_batch, record
from tests.simulation.cluster import simulated

from .test_kafka_batches import ask, produce


def by_prefix(batch):
    for each in batch.records():
        if each.value.startswith(b"bad"):
            return ValidationResult.error("no good")
        if each.value.startswith(b"debug"):
            return ValidationResult.SKIP
    return ValidationResult.OK


def numbered(count, prefix=b"", padding=0):
    return [prefix + b"%d" % n + bytes(padding) for n in range(count)]


async def values(log, partition=0):
    return [each.value async for each in log.read("t", partition=partition)]


async def send_all(log, sent):
    async with log.producer("t") as producer:
        for value in sent:
            await producer.send(value)
    return producer


def kafka_batch(*sent, keys=None, **options):
    records = (record(n, value, keys[n]) if keys else record(n, value) for n, value in enumerate(sent))
    return raw_batch(b"".join(records), len(sent), **options)


def native_batch(sequence, *sent, keys=(), first_position=SEPARABLE):
    envelope, body = pack_batch(Columns(keys, sent, [0]))
    envelope.producer_id, envelope.sequence, envelope.first_position = 7, sequence, first_position
    return envelope.wrap(body)


@simulated(brokers=1, validator=by_prefix)
async def test_producer_loses_only_the_skipped_record_and_append_batch_stays_whole(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        good = numbered(1000)
        producer = await send_all(log, [*good[:700], b"debug", *good[700:]])
        assert (producer.acknowledged, producer.skipped) == (1000, 1)
        assert await log.append_batch("t", [b"a", b"debug"]) == Ack(0, None, 0)
        with pytest.raises(Rejected, match=r"^no good$"):
            await log.append_batch("t", [b"a", b"bad"])
        assert await values(log) == good


@simulated(brokers=1, validator=by_prefix)
async def test_records_that_pass_keep_all_their_fields_and_their_versions(cluster):
    async with cluster.client() as log:
        await log.create_topic("t", index_keys=True)
        sent = [Event(value, b"k", (("n", b"%d" % n),), n) for n, value in enumerate([b"a", b"debug", b"b"])]
        async with log.producer("t") as producer:
            for event in sent:
                await producer.send(event)
        assert [Event(it.value, it.key, it.headers, it.timestamp) async for it in log.read("t", key="k")] == sent[::2]
        assert (await log.append("t", b"c", key="k", expected_version=2)).position == 2


@simulated(brokers=1, validator=by_prefix)
async def test_partition_has_all_before_the_rejected_record_and_nothing_after(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        good = numbered(60, padding=50_000)  # several batches are under way
        with pytest.raises(RecordRejected, match=r"record 16 \(.*b'bad one'.*no good") as caught:
            async with log.producer("t") as producer:
                for value in [b"debug", *good[:15], b"bad one", *good[15:], b"bad two"]:
                    await producer.send(value)
        error = pickle.loads(pickle.dumps(caught.value))
        assert (error.index, error.partition, error.record.value, error.reason) == (16, 0, b"bad one", "no good")
        assert (producer.acknowledged, producer.skipped) == (15, 1)
        await log.append("t", b"the client goes on")
        assert await values(log) == [*good[:15], b"the client goes on"]


@pytest.mark.parametrize("key", [None, b"k"])
@simulated(brokers=1, validator=by_prefix)
async def test_rejected_record_of_a_burst_is_named_by_its_place_among_all_sends(cluster, key):
    async with cluster.client() as log:
        await log.create_topic("t", partitions=4)
        with pytest.raises(RecordRejected) as caught:
            async with log.producer("t") as producer:
                for n, value in enumerate([*numbered(95), b"bad", *numbered(20, b"late")]):
                    await producer.send(value, key=key, partition=n // 10 % 4 if n % 10 == 0 else None)
        assert (caught.value.index, caught.value.record.value) == (95, b"bad")


@simulated(brokers=1, validator=by_prefix)
async def test_rejection_stops_neither_other_partitions_nor_other_writers(cluster):
    async with cluster.client() as log:
        await log.create_topic("t", partitions=3)
    async with cluster.client() as log, log.producer("t") as other:
        with pytest.raises(RecordRejected, match="partition 1 stopped at record 4") as caught:
            async with log.producer("t") as producer:
                for partition, value in [(0, b"a"), (2, b"bad"), (1, b"b"), (2, b"c"), (1, b"bad"), (0, b"d")]:
                    await producer.send(value, partition=partition)
                for value in numbered(3):
                    await trio.lowlevel.checkpoint()
                    await other.send(value, partition=2)
        await other.flush()
        assert [(it.index, it.partition) for it in (caught.value, *caught.value.others)] == [(1, 2), (4, 1)]
        assert [await values(log, n) for n in range(3)] == [[b"a", b"d"], [b"b"], numbered(3)]


@simulated(brokers=1, validator=lambda batch: ValidationResult.OK if len(batch.records()) < 4 else 1 / 0)
async def test_records_that_pass_alone_are_written_though_they_fail_together(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        await send_all(log, numbered(100))
        assert await produce(cluster, kafka_batch(*numbered(10, b"k"))) == Appended(Kind.RECORDS, 100)
        assert await values(log) == numbered(100) + numbered(10, b"k")


TURNS, CALLS = [0], []


def noting(batch):
    CALLS.append((batch.records(), TURNS[0]))
    return by_prefix(batch)


@pytest.mark.parametrize(("skipped", "most_calls"), [(0, 1), (1, 40), (500, 2000), (1000, 1020)])
@simulated(brokers=1, validator=noting)
async def test_validator_is_called_sparingly_at_true_positions_and_other_tasks_get_turns(cluster, skipped, most_calls):
    async def count_turns():
        while TURNS[0] < 300:
            TURNS[0] += 1
            await trio.lowlevel.checkpoint()

    async with cluster.client() as log:
        await log.create_topic("t")
        await log.append("t", b"first")
        CALLS.clear()
        TURNS[0] = 0
        sent = [b"debug" if (n + 300) * skipped % 1000 < skipped else b"%d" % n for n in range(1000)]
        cluster.tasks.start_soon(count_turns)
        await ask(cluster, Append(cluster.partition_id("t"), native_batch(0, *sent)))
        stored = await values(log)
        assert stored[1:] == [value for value in sent if value != b"debug"] and len(stored) == 1001 - skipped
        assert len(CALLS) <= most_calls
        passed = [records for records, _ in CALLS if all(it.value != b"debug" for it in records)]
        assert all(stored[it.position] == it.value for records in passed for it in records)
        turns = [turn for _, turn in CALLS]
        assert max(map(turns.count, set(turns))) <= 2 * 16 + 1  # trio runs the tasks of a turn in any order


@simulated(brokers=3, validator=by_prefix)
async def test_later_leader_repeats_each_outcome_and_takes_nothing_behind_a_rejection(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        partition = cluster.partition_id("t")
        sent = native_batch(0, b"a", b"debug"), native_batch(2, b"b", b"bad", b"c"), native_batch(5, b"d")
        first = [await ask(cluster, Append(partition, batch)) for batch in sent]
        assert [Sifted.of(reply.reason) for reply in first[:2]] == [Sifted(1, 1), Sifted(1, 0, "no good")]
        assert first[2].code is Code.SEQUENCE_GAP
        cluster[cluster.leader(partition)].cut_power()
        await log.append("t", b"e")
        assert [await ask(cluster, Append(partition, batch)) for batch in sent] == first
        assert await values(log) == [b"a", b"b", b"e"]


@simulated(brokers=1)
async def test_faulty_batch_of_a_producer_stops_it_too(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        partition = cluster.partition_id("t")
        reply = await ask(cluster, Append(partition, native_batch(0, b"a")[:-1] + b"?"))
        assert Sifted.of(reply.reason) == Sifted(0, 0, "the batch fails its checksum")
        assert (await ask(cluster, Append(partition, native_batch(1, b"b")))).code is Code.SEQUENCE_GAP


@simulated(brokers=1, validator=by_prefix)
async def test_kafka_batch_keeps_the_records_that_pass_once_and_names_the_one_that_is_rejected(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        for _ in range(2):
            mixed = await produce(cluster, kafka_batch(b"a", b"debug", b"b", producer=(7, 0, 0), codec="gzip"))
            assert mixed.kind == Kind.SKIPPED
        refused = await produce(cluster, kafka_batch(b"c", b"debug", b"bad", producer=(7, 0, 3)))
        assert (refused.code, refused.message) == (Code.REJECTED, "the batch's record 2 (counting from 0): no good")
        assert await produce(cluster, kafka_batch(b"c", producer=(7, 0, 3))) == Appended(Kind.RECORDS, 2)
        assert await values(log) == [b"a", b"b", b"c"]


@simulated(brokers=3, validator=by_prefix)
async def test_kafka_producer_may_number_on_after_a_rejection_once_it_has_heard_of_it(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        bad, following = kafka_batch(b"a", b"bad", producer=(7, 0, 0)), kafka_batch(b"b", producer=(7, 0, 2))
        for _ in range(2):  # the first answers are lost
            assert (await produce(cluster, bad)).code is Code.REJECTED
            assert (await produce(cluster, following, FOLLOWS_FLAG)).code is Code.SEQUENCE_GAP
            assert (await produce(cluster, following)).code is Code.UNAVAILABLE
        cluster[cluster.leader(cluster.partition_id("t"))].cut_power()
        await log.append("t", b"between")
        assert (await produce(cluster, kafka_batch(b"x", producer=(7, 0, 3)))).code is Code.SEQUENCE_GAP
        assert (await produce(cluster, following)).code is Code.UNAVAILABLE
        assert await produce(cluster, following) == Appended(Kind.RECORDS, 1)


@simulated(brokers=1)
async def test_key_on_the_wrong_partition_is_refused_with_the_cure_only_where_keys_are_indexed(cluster):
    async with cluster.client() as log:
        await log.create_topic("t", partitions=2, index_keys=True)
        await log.create_topic("plain", partitions=2)
        own, stray = (next(key for key in numbered(9) if partition_for_key(key, 2) == n) for n in range(2))
        data = kafka_batch(b"a", b"b", keys=[own, stray])
        refused = await produce(cluster, data)
        assert refused.code is Code.REJECTED and "partitioner=murmur2_random" in refused.message
        assert f"record 1 (counting from 0): key {stray!r} belongs on partition 1, not 0" in refused.message
        whole = native_batch(0, b"a", b"b", keys=[own, stray], first_position=0)
        assert (await ask(cluster, Append(cluster.partition_id("t"), whole))).kind == Kind.REJECTED
        assert await produce(cluster, kafka_batch(b"c", b"d", keys=[own, None])) == Appended(Kind.RECORDS, 0)
        assert await values(log) == [b"c", b"d"]
        plain = Append(cluster.partition_id("plain"), envelope_for(data).wrap(data))
        assert await ask(cluster, plain) == Appended(Kind.RECORDS, 0)
