"""Cutting a segment for retention meets damage, or a disk that is nearly full."""

from unittest.mock import patch

import pytest
import trio

from quorumlog.partitions.records import trimmer
from quorumlog.protocol.limits import KIB
from tests.simulation.cluster import simulated

from .damage import QUICK, contents, files, flip, read_own_copy
from .test_repair import NO_SCRUB, are_alike
from .test_shrinking import fill, stored_kib, value_at


def spoil_record(machine, partition, position):
    mark = value_at(position)[:32]
    [(path, data)] = [(path, data) for path, data in files(machine, partition, ".log").items() if mark in data]
    flip(machine, path, data.index(mark))


async def fill_sealed_segment(cluster, log):
    """Positions 0 to 39, in a segment that a restart does not scan."""
    await log.create_topic("t")
    await fill(log, range(40))
    partition = cluster.partition_id("t")
    cluster.replicas(partition)[cluster.leader(partition)].roll()
    await trio.sleep(3 * cluster.timeout_s)
    return partition


@pytest.mark.parametrize("position", [5, 37], ids=["among what goes", "among what stays"])
@simulated(raft=QUICK, constants=NO_SCRUB)
async def test_replica_that_finds_damage_after_the_others_have_cut_the_segment_heals(cluster, position):
    async with cluster.client() as log:
        partition = await fill_sealed_segment(cluster, log)
        cluster[3].kill()
        spoil_record(cluster[3], partition, position)
        await log.alter_topic("t", retention_bytes=12 * KIB)
        await trio.sleep(2)
    await cluster.start()
    await cluster.until(lambda: stored_kib(cluster) < 20, within_s=10)
    assert await read_own_copy(cluster, 3) == list(map(value_at, range(28, 40)))
    await trio.sleep(1)
    assert cluster[3].node.problems.current() == []
    assert are_alike(cluster, partition)


@simulated(raft=QUICK, constants=NO_SCRUB)
async def test_replica_that_has_cut_the_segment_is_mended_from_those_that_have_no_room_to(cluster):
    async with cluster.client() as log:
        partition = await fill_sealed_segment(cluster, log)
        for broker in (1, 2):
            cluster[broker].disk.free_bytes = 8 * KIB
        await log.alter_topic("t", retention_bytes=12 * KIB)
        await trio.sleep(2)
    assert len({tuple(contents(cluster[n], partition)) for n in (1, 3)}) == 2
    spoil_record(cluster[3], partition, 37)
    assert await read_own_copy(cluster, 3) == list(map(value_at, range(28, 40)))


@simulated(brokers=1, raft=QUICK, refereed=False)
async def test_room_for_a_copy_is_measured_only_once_the_cut_before_it_has_freed_its_segment(cluster):
    """Copies that each fit could together fill the disk, which stops the broker."""
    disk, events = cluster[1].disk, []
    async with cluster.client() as log:
        await log.create_topic("t", partitions=4)
        for partition in range(4):
            for first in range(0, 40, 4):
                await log.append_batch("t", map(value_at, range(first, first + 4)), partition=partition)
        disk.space = noting(disk.space, events, "measured", lambda path: path.parent.name == "replicas")
        disk.remove = noting(disk.remove, events, "freed", lambda path: path.suffix == ".log")
        await log.alter_topic("t", retention_bytes=20 * KIB)
        await cluster.until(lambda: len(events) >= 8, within_s=10)
    assert events == ["measured", "freed"] * 4


def noting(operation, events, event, matches):
    def noted(path):
        if matches(path):
            events.append(event)
        return operation(path)

    return noted


@simulated(brokers=1, raft=QUICK, refereed=False)
async def test_segments_are_searched_one_at_a_time_and_only_if_a_laxer_retention_wrote_them(cluster):
    """A search holds entries in memory that the budget does not count."""
    searching, counts, read_in_job = set(), [], trimmer.read_in_job

    def counted(replica, job, then, respond):
        searching.add(replica)
        counts.append(len(searching))
        read_in_job(replica, job, lambda found: (searching.remove(replica), then(found)), respond)

    async def fill_with_large_batches(topic):
        for partition in range(4):
            for first in range(0, 40, 20):
                await log.append_batch(topic, map(value_at, range(first, first + 20)), partition=partition)

    async with cluster.client() as log:
        with patch.object(trimmer, "read_in_job", counted):
            await log.create_topic("strict", partitions=4, retention_bytes=8 * KIB)
            await log.create_topic("lax", partitions=4)
            await trio.sleep(2 * cluster.timeout_s)
            await fill_with_large_batches("strict")
            await fill_with_large_batches("lax")
            await trio.sleep(2 * cluster.timeout_s)
            assert counts == []
            await log.alter_topic("lax", retention_bytes=8 * KIB)
            await cluster.until(lambda: len(counts) >= 4, within_s=10)
    assert set(counts) == {1}
