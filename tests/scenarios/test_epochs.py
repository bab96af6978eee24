"""After a forced recovery new records get the positions of lost ones, and nobody who had read those skips them."""

from contextlib import asynccontextmanager

import pytest
import trio

from quorumlog import Checkpoint, PartitionLost
from quorumlog.client.internal import send_request
from quorumlog.protocol.epochs import Cut, epoch_at, resume_at
from quorumlog.protocol.errors import Rejected
from quorumlog.protocol.groups import Offer, SavedPosition, Share
from quorumlog.protocol.ids import CATALOG, GROUPS
from quorumlog.protocol.requests import CommitPositions, JoinGroup, MoveReplicas, SyncGroup
from tests.scenarios.failures.support import CALM
from tests.simulation.cluster import simulated
from tests.simulation.faults import wipes

from .changes import values
from .test_forced_recovery import recover

KEPT, LOST, NEW = [b"kept0", b"kept1"], [b"lost2", b"lost3"], [b"new2", b"new3", b"new4"]


def deafen(cluster, broker, partition):
    cluster.replicas(partition)[broker].receive = lambda *_: None


@asynccontextmanager
async def losing_a_tail(cluster, log, new=NEW):
    """In the block t holds KEPT and LOST. After it, it holds KEPT and `new`, and broker 3 is alone."""
    await log.create_topic("t", exist_ok=True)
    await log.transfer_leader("t", 0, to=1)
    await log.append_batch("t", KEPT)
    await trio.sleep(1)
    deafen(cluster, 3, cluster.partition_id("t"))
    await log.append_batch("t", LOST)
    yield
    await trio.sleep(1)
    cluster[1].kill()
    cluster[2].kill()
    await trio.sleep(2)
    await recover(log)
    if new:
        await log.append_batch("t", new)


async def consumed(log, group="g"):
    async with log.consumer("t", group=group, follow=False) as consumer:
        return [record.value async for record in consumer]


def test_position_goes_back_to_the_first_cut_since_its_epoch():
    cuts = Cut(100, 5), Cut(200, 5), Cut(300, 9)
    assert [resume_at(cuts, 12, epoch) for epoch in (0, 100, 200, 300)] == [5, 5, 9, 12]
    assert resume_at(cuts, 3, 0) == 3
    assert resume_at(cuts, 12, 150) == 0  # an epoch that a later recovery lost
    assert [epoch_at(cuts, position) for position in (4, 5, 8, 9)] == [0, 200, 200, 300]


@pytest.mark.parametrize("new", [NEW, NEW[:1]], ids=["past the old end", "short of it"])
@simulated(raft=CALM, refereed=False)
async def test_group_and_checkpoint_go_on_from_the_cut(cluster, new):
    async with cluster.client() as log:
        async with losing_a_tail(cluster, log, new):
            assert await consumed(log) == KEPT + LOST
            await log.reset_group("behind", "t", to=1)
            checkpoint = await log.checkpoint("t")
            async for record in log.read("t", start=checkpoint):
                checkpoint.advance(record)
        assert (await log.describe_group("g")).lag == len(new)
        assert await consumed(log) == new
        assert await consumed(log, "behind") == KEPT[1:] + new
        records = [record async for record in log.read("t", start=Checkpoint(str(checkpoint)))]
        assert [record.value for record in records] == new

        # That happens once, also through a restart.
        checkpoint.advance(records[-1])
        cluster[3].cut_power()
        cluster[3].start()
        await log.append("t", b"last")
        assert await consumed(log) == await values(log, start=checkpoint) == [b"last"]
        kept, _, first_new, *_ = [record.incarnation async for record in log.read("t")]
        assert kept == checkpoint.topic_id != first_new


@simulated(raft=CALM, refereed=False)
async def test_running_reader_and_consumer_go_back_and_the_recipe_drops_nothing(cluster):
    async def follow():
        async for record in log.read("t", follow=True):
            read.append(record.value)

    async def relay():
        async with log.consumer("t", group="g", session_timeout=60) as consumer:
            async for record in consumer:
                await log.append("out", record.value, source=consumer.source(record), sequence=record.position)

    read = []
    async with cluster.client() as log, trio.open_nursery() as tasks:
        await log.create_topic("out")
        async with losing_a_tail(cluster, log):
            tasks.start_soon(follow)
            tasks.start_soon(relay)
            await trio.sleep(2)
        await trio.sleep(5)
        assert read == await values(log, "out") == KEPT + LOST + NEW
        tasks.cancel_scope.cancel()


@simulated(raft=CALM, refereed=False)
async def test_member_cannot_commit_a_position_from_before_the_cut(cluster):
    """Kafka's consumers and older clients know nothing of epochs."""
    async with cluster.client() as log:
        async with losing_a_tail(cluster, log):
            partition = cluster.partition_id("t")
            joined = await send_request(log, JoinGroup("g", "m", 0, "any", [Offer("p", b"")], 600_000, 600_000))
            await send_request(log, SyncGroup("g", "m", joined.generation, [Share("m")]))
        with pytest.raises(Rejected, match="no longer a member"):
            await send_request(log, CommitPositions("g", "m", joined.generation, [SavedPosition(partition, 4)], True))
        assert await consumed(log) == KEPT + NEW


@simulated(raft=CALM, refereed=False)
async def test_commit_of_a_lost_record_does_not_cover_its_successor(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        async with log.consumer("t", group="g", auto_commit=False, session_timeout=60) as consumer:
            async with losing_a_tail(cluster, log):
                *_, lost = [await anext(consumer) for _ in KEPT + LOST]
            while (await anext(consumer)).value != NEW[-1]:
                pass
            with pytest.raises(PartitionLost):
                await consumer.commit(lost)


@simulated(raft=CALM, refereed=False)
async def test_partition_that_begins_again_empty_is_read_from_its_start(cluster):
    async with cluster.client() as log:
        await log.create_topic("t", replicas=1)
        await send_request(log, MoveReplicas(cluster.partition_id("t"), [3]))
        await log.append_batch("t", LOST)
        assert await consumed(log) == LOST
        checkpoint = await log.checkpoint("t", at="latest")
        cluster[3].kill()
        await trio.sleep(2)
        await recover(log)
        await log.append_batch("t", NEW)
        assert await consumed(log) == await values(log, start=checkpoint) == NEW


@simulated(brokers=1, raft=CALM, refereed=False)
async def test_reinstated_copy_that_was_cut_short_is_read_from_the_cut(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        for _ in range(10):
            await log.append("t", b"old")
        await consumed(log)
        wipes.lose_tail(cluster, cluster[1], cluster.partition_id("t"))
        cluster[1].start()
        await trio.sleep(3)
        await recover(log)
        assert (await log.append_batch("t", [b"new"] * 10)).position < 10
        assert await consumed(log) == [b"new"] * 10


@pytest.mark.thorough
@simulated(brokers=5, raft=CALM, refereed=False)
async def test_groups_that_are_recovered_from_before_the_rewind_are_moved_back_again(cluster):
    async with cluster.client() as log:
        await log.create_topic("t", replicas=1)
        await send_request(log, MoveReplicas(cluster.partition_id("t"), [4]))
        await log.append_batch("t", LOST)
        await consumed(log)
        await trio.sleep(1)
        deafen(cluster, 5, GROUPS)
        cluster[4].kill()
        await trio.sleep(2)
        await recover(log)
        await send_request(log, MoveReplicas(cluster.partition_id("t"), [1, 5]))
        await log.append_batch("t", NEW)
        await trio.sleep(1)
        for broker in (1, 2, 3, 5):
            cluster[broker].kill()
        cluster[5].start()
        await trio.sleep(3)
        assert not cluster[5].node.coordinator.store.state.epochs
        await recover(log)
        assert await consumed(log) == NEW


@pytest.mark.thorough
@simulated(raft=CALM, refereed=False)
async def test_partition_that_the_catalog_forgot_and_that_is_added_again_is_read_from_its_start(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        await trio.sleep(1)
        deafen(cluster, 3, CATALOG)
        await log.alter_topic("t", partitions=2)
        await log.append_batch("t", LOST, partition=1)
        assert await consumed(log) == LOST
        checkpoint = await log.checkpoint("t", at="latest")
        await trio.sleep(1)
    for broker in (1, 2, 3):
        cluster[broker].kill()
    cluster[3].start()
    await trio.sleep(3)
    async with cluster.client() as log:
        await recover(log)
        assert await values(log, start=checkpoint) == []
        await log.alter_topic("t", partitions=2)
        await log.append_batch("t", NEW, partition=1)
        assert await consumed(log) == await values(log, start=checkpoint) == NEW
