"""A replica's index of keys hangs, fails or is far behind, on the simulated cluster."""

import errno
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import trio

from quorumlog import PositionConflict
from quorumlog.partitions.records.indexer import _ROW_MEMORY_BYTES
from tests.simulation.cluster import simulated


async def make_stream(cluster, log):
    """Broker 1 leads it, and has nothing left to write."""
    await log.create_topic("t", index_keys=True)
    await log.append("t", b"0", key="k", expected_version=0)
    await trio.sleep(2)
    partition = cluster.partition_id("t")
    assert cluster.leader(partition) == 1
    return partition


@contextmanager
def failing(cluster, records):
    with (
        patch.object(records.indexer._index, "open", side_effect=OSError(errno.EMFILE, "Too many open files")),
        patch.object(cluster.referee, "check_job_error"),
    ):
        yield


@simulated()
async def test_conditional_append_goes_on_when_an_idle_leaders_disk_hangs(cluster):
    async with cluster.client() as log:
        await make_stream(cluster, log)
        cluster[1].disk_latency_s = 1e9
        await log.append("t", b"1", key="k", expected_version=1)
        assert [record.value async for record in log.read("t", key="k")] == [b"0", b"1"]


@simulated(brokers=1)
async def test_plain_append_does_not_wait_for_ever_behind_a_lookup_that_hangs(cluster):
    async with cluster.client() as log, cluster.client() as other, trio.open_nursery() as tasks:
        partition = await make_stream(cluster, log)
        cluster[1].hangs_s = [1e9]
        tasks.start_soon(lambda: log.append("t", b"1", key="k", expected_version=1))
        await cluster.until(lambda: cluster.records(partition, 1).indexer._asked)
        await other.append("t", b"plain", key="other")
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("hung_jobs", [1, 2])
@simulated(brokers=1)
async def test_conditional_append_does_not_wait_for_a_step_of_the_index(cluster, hung_jobs):
    """If the look-up beside that step hangs too, it is made again after the step."""
    async with cluster.client() as log:
        records = cluster.records(await make_stream(cluster, log), 1)
        cluster[1].hangs_s = [3, 1e9][:hung_jobs]
        records.indexer.ask(lambda index: None, lambda found: None)
        with trio.fail_after(1 if hung_jobs == 1 else 6):
            await log.append("t", b"1", key="k", expected_version=1)


@simulated()
async def test_leader_whose_index_keeps_failing_hands_over_until_it_works_again(cluster):
    async with cluster.client() as log:
        partition = await make_stream(cluster, log)
        with failing(cluster, cluster.records(partition, 1)):
            await log.append("t", b"1", key="k", expected_version=1)
            term = cluster.replicas(partition)[2].raft.context.term
            await trio.sleep(20)
            assert cluster.replicas(partition)[2].raft.context.term == term
        await cluster.until(lambda: cluster.leader(partition) == 1)
        with pytest.raises(PositionConflict) as conflict:
            await log.append("t", b"stale", key="k", expected_version=1)
        assert conflict.value.actual == 2


@simulated()
async def test_leader_whose_index_takes_long_to_make_again_hands_over(cluster):
    async with cluster.client(timeout=10) as log:
        partition = await make_stream(cluster, log)
        for version in range(1, 200):
            await log.append("t", b"%d" % version, key="k")
        await trio.sleep(2)
        leader = cluster.records(partition, 1)
        with failing(cluster, leader):
            leader.indexer._index.discard(0)
            await log.append("t", b"200", key="k")
            await cluster.until(lambda: leader.indexer.end_position == 0)
        cluster[1].disk_latency_s = 0.2
        with patch("quorumlog.partitions.records.indexer._STEP_BYTES", 1):
            await log.append("t", b"201", key="k", expected_version=201)


@simulated()
async def test_partition_whose_every_index_fails_still_elects_a_leader_and_takes_plain_appends(cluster):
    async with cluster.client() as log:
        partition = await make_stream(cluster, log)
        one, two, three = (cluster.records(partition, broker) for broker in (1, 2, 3))
        with failing(cluster, one), failing(cluster, two), failing(cluster, three):
            await log.append("t", b"1", key="k")
            await trio.sleep(20)
            cluster[cluster.leader(partition)].kill()
            await log.append("t", b"2", key="k")
        await log.append("t", b"3", key="k", expected_version=3)


@simulated(brokers=1)
async def test_idle_index_keeps_no_more_than_its_share_of_memory(cluster):
    async with cluster.client() as log:
        await log.create_topic("t", index_keys=True)
        await log.append("t", b"first", key="k", expected_version=0)
        records = cluster.records(cluster.partition_id("t"), 1)
        indexer, budget = records.indexer, records.replica.host.budget
        budget.key_index_bytes = 50 * _ROW_MEMORY_BYTES
        for count, unsaved_rows in (100, 0), (40, 40):
            await log.append_batch("t", [b"%d of %d" % (n, count) for n in range(count)], key="k")
            await cluster.until(lambda: not indexer._lag)
            assert indexer._index.unsaved_rows == unsaved_rows
        await log.create_topic("halves-the-share", index_keys=True)
        await cluster.until(lambda: not indexer._index.unsaved_rows)  # when the scrub comes by


@simulated(brokers=1)
async def test_index_that_cannot_be_saved_still_answers_and_does_not_grow(cluster):
    async with cluster.client() as log:
        records = cluster.records(await make_stream(cluster, log), 1)
        records.replica.host.budget.key_index_bytes = 2 * _ROW_MEMORY_BYTES
        with (
            patch.object(records.indexer._index, "_create", side_effect=OSError(errno.ENOSPC, "No space left")),
            patch.object(cluster.referee, "check_job_error"),
        ):
            await log.append("t", b"1", key="k")
            with trio.fail_after(cluster.timeout_s / 2):
                assert [record.value async for record in log.read("t", key="k")] == [b"0", b"1"]
            await log.append("t", b"2", key="k")
            await trio.sleep(3 * cluster.timeout_s)
            assert records.indexer._index.unsaved_rows == 2
        await log.append("t", b"3", key="k", expected_version=3)
