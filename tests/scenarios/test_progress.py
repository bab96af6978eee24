"""Checkpoints, sources and groups through the changes that give a position or a key another meaning."""

import pickle
from copy import copy

import pytest
import trio

from quorumlog import Checkpoint, GroupNotFound, GroupReset, Rejected, Source, StaleCheckpoint
from quorumlog.broker.monitoring.metrics import samples_of
from quorumlog.client.internal import send_request
from quorumlog.gateway.monitoring.metrics import Metric
from quorumlog.protocol.groups import Offer, Share
from quorumlog.protocol.partitioner import partition_for_key
from quorumlog.protocol.records import Record
from quorumlog.protocol.requests import JoinGroup, SyncGroup
from tests.scenarios.failures.support import CALM
from tests.simulation.cluster import simulated

from .changes import values

ID = "a" * 32
MOVES = next(key for n in range(99) if partition_for_key(key := b"%d" % n, 2))  # from partition 0 of 1 to 1 of 2
lone = simulated(brokers=1, raft=CALM, refereed=False)  # the referee takes no value twice, and a relay copies them


async def relay(log, group="g"):
    """The recipe of docs/groups.md, with two outputs for each input."""
    async with log.consumer("t", group=group, follow=False) as consumer:
        async for record in consumer:
            for n, output in enumerate([record.value, record.value.upper()]):
                await log.append("out", output, source=consumer.source(record, n), sequence=record.position)


async def make_again(log, *written):
    await log.delete_topic("t")
    await log.create_topic("t")
    await log.append_batch("t", written)


def test_checkpoint_is_saved_as_text_and_takes_only_its_own_topics_records():
    checkpoint = Checkpoint(f"{ID}.0-5.1-0\r\n")
    before = copy(checkpoint)
    checkpoint.advance(Record("t", 2, 7, 0, None, None, (), f"{ID}-1234"))
    assert str(checkpoint) == f"{ID}.0-5.1-0.2-8-1234"
    assert Checkpoint(str(checkpoint)) == pickle.loads(pickle.dumps(checkpoint)) == checkpoint != before
    assert (checkpoint.topic_id, checkpoint.positions) == (ID, {0: 5, 1: 0, 2: 8})
    with pytest.raises(ValueError, match="is from topic b"):
        checkpoint.advance(Record("t", 0, 9, 0, None, None, (), "b" * 32))


@pytest.mark.parametrize("text", ["", ID, f"{ID}.0-", f"{ID}.0-1.0-2", '{"0": 5}', f"{ID}.0--1"])
def test_other_text_is_no_checkpoint(text):
    with pytest.raises(ValueError, match="checkpoint"):
        Checkpoint(text)


def test_restored_record_equals_its_original():
    one, other = (Record("t", 0, 0, 0, None, b"v", (), topic_id) for topic_id in (ID, "b" * 32))
    assert one == other and len({one, other}) == 1 and one != Record("t", 0, 1, 0, None, b"v", (), ID)


@lone
async def test_checkpoint_resumes_and_is_an_error_once_the_topic_is_made_again(cluster):
    async with cluster.client() as log, cluster.client() as other:
        await log.create_topic("t")
        await log.append_batch("t", [b"a", b"b"])
        checkpoint = await log.checkpoint("t")
        async for record in log.read("t", start=checkpoint, limit=1):
            checkpoint.advance(record)
        await log.alter_topic("t", partitions=2)
        await log.append("t", b"c", partition=1)
        assert sorted(await values(log, start=checkpoint)) == [b"b", b"c"]
        await make_again(other, b"x", b"y", b"z")
        for follow in (False, True):
            with pytest.raises(StaleCheckpoint, match="made again or restored"):
                await values(log, start=checkpoint, follow=follow)
        with pytest.raises(StaleCheckpoint):
            await log.reset_group("g", "t", to=checkpoint)


@lone
async def test_recipe_writes_each_output_once_through_a_crash(cluster):
    group = "g" * 255
    async with cluster.client() as log:
        await log.create_topic("t")
        await log.create_topic("out")
        await log.append_batch("t", [b"a", b"b"])
        await log.reset_group(group, "t", to="earliest")
        async with log.consumer("t", group=group) as consumer:
            record = await anext(consumer)
            await log.append("out", record.value, source=consumer.source(record), sequence=record.position)
        cluster[1].cut_power()
        cluster[1].start()
        await relay(log, group)
        assert await values(log, "out") == [b"a", b"A", b"b", b"B"]


@lone
async def test_recipe_drops_nothing_after_a_reset_or_once_the_topic_is_made_again(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        await log.create_topic("out")
        await log.append_batch("t", [b"a", b"b"])
        await log.reset_group("g", "t", to=1)
        await relay(log)
        await log.reset_group("g", "t", to="earliest")
        await relay(log)
        await make_again(log, b"c")
        await relay(log)
        assert b"".join(await values(log, "out")) == b"bBaAbBcC"


@simulated(raft=CALM, constants=(("partitions.records.restoring.MAX_STEP_SOURCES", 2),))
async def test_sources_are_listed_and_forgotten_for_good(cluster):
    async with cluster.client(only=3) as log:
        await log.create_topic("t", partitions=2, segment_bytes=1024)
        for name, partition in ("c", 0), ("a", 0), ("b", 0), ("a", 1):
            await log.append("t", f"{name}{partition}", partition=partition, source=name, sequence=7 + partition)
        assert await log.sources("t") == [Source("a", 0, 7), Source("a", 1, 8), Source("b", 0, 7), Source("c", 0, 7)]
        assert await log.forget_sources("t", "a", partition=1) == ["a"]
        assert await log.sources("t", partition=1) == []
        assert await log.forget_sources("t", "a", "c", "never") == ["a", "c"]
        for n in range(3):  # so that it goes through a snapshot
            await log.append("t", cluster.random_for(f"bulk {n}").randbytes(1024), partition=0)
        for machine in cluster.machines:
            machine.cut_power()
            machine.start()
        assert await log.sources("t") == [Source("b", 0, 7)]
        assert not (await log.append("t", b"v", partition=0, source="a", sequence=1)).duplicate
        assert (await log.append("t", b"v", partition=0, source="b", sequence=1)).duplicate


@simulated(raft=CALM)
async def test_topic_with_sources_gains_no_partitions_until_they_are_forgotten(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        await log.transfer_leader("t", 0, to=3)
        await log.append("t", b"v", key=MOVES, source="outbox", sequence=1)
        with pytest.raises(Rejected, match=r"it has sources.*written twice"):
            await log.alter_topic("t", partitions=2)
        assert (await log.append("t", b"v", key=MOVES, source="outbox", sequence=1)).duplicate
        assert (await log.alter_topic("t", partitions=1, segment_bytes=2048)).segment_bytes == 2048
        await log.forget_sources("t", "outbox")
        assert (await log.alter_topic("t", partitions=2)).partitions == 2


@lone
async def test_topic_gains_no_partitions_while_a_group_lags(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        await log.create_topic("other")
        await log.append("other", b"v")
        await log.reset_group("elsewhere", "other", to="earliest")
        await log.append("t", b"old", key=MOVES)
        await log.reset_group("g", "t", to="earliest")
        with pytest.raises(Rejected, match=r"group g has a lag of 1 .* new records before its old ones"):
            await log.alter_topic("t", partitions=2)
        async with log.consumer("t", group="g") as consumer:
            await anext(consumer)
            with trio.move_on_after(0.01):  # it is done, and has yet to be committed
                await anext(consumer)
            await log.alter_topic("t", partitions=2)
        await log.append("t", b"new", key=MOVES)
        assert (await log.alter_topic("t", partitions=3, force=True)).partitions == 3


@lone
async def test_group_that_has_yet_to_commit_lags_too(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        await log.append("t", b"old", key=MOVES)
        joined = await send_request(log, JoinGroup("g", "m", 0, "any", [Offer("p", b"")], 60_000, 60_000))
        await send_request(log, SyncGroup("g", "m", joined.generation, [Share("m", [cluster.partition_id("t")])]))
        with pytest.raises(Rejected, match="group g has a lag of 1"):
            await log.alter_topic("t", partitions=2)


@pytest.mark.parametrize(("idle_s", "options"), [(0, {"source": "outbox", "sequence": 1}), (5, {})])
@lone
async def test_writer_that_missed_the_growth_sends_its_key_to_the_new_partition(cluster, idle_s, options):
    async with cluster.client() as log, cluster.client() as writer:
        await log.create_topic("t")
        await writer.append("t", b"old", key=MOVES)
        await log.alter_topic("t", partitions=2)
        await trio.sleep(idle_s)
        assert (await writer.append("t", b"new", key=MOVES, **options)).partition == 1


@lone
async def test_reset_says_that_it_made_a_group_and_names_the_near_match(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        assert await log.reset_group("billing", "t", to="latest") == GroupReset(created=True, similar=[])
        assert await log.reset_group("warehouse", "t", to="latest") == GroupReset(created=True, similar=[])
        assert await log.reset_group("billing", "t", to="latest") == GroupReset(created=False, similar=[])
        with pytest.raises(GroupNotFound, match="did you mean warehouse"):
            await log.delete_group("WAREHOUSE")
        assert await log.reset_group("biling", "t", to="latest") == GroupReset(created=True, similar=["billing"])


@lone
async def test_group_that_retention_has_passed_is_a_problem_with_the_number_of_records(cluster):
    async with cluster.client() as log:
        await log.create_topic("t", retention_bytes=1, segment_bytes=1024)
        await log.append("t", b"handled")
        await log.reset_group("g", "t", to="latest")
        for _ in range(5):
            await log.append("t", cluster.random_for("bulk").randbytes(1024))
        await trio.sleep(5)
        missed = (await log.positions("t"))[0].start - 1
        group, [problem] = await log.describe_group("g"), (await log.status()).problems
        assert group.missed == group.partitions[0].missed == missed > 1
        assert (problem.kind, problem.severity) == ("group_missed_records", "warning")
        assert problem.message.startswith(f"group g has missed {missed} records of t/0")
        assert (Metric.GROUP_MISSED_RECORDS, ("g", "t", "0"), missed) in samples_of(cluster[1].node.metric_sources)
        await log.reset_group("g", "t", to="earliest")
        assert ((await log.describe_group("g")).missed, (await log.status()).problems) == (0, [])
