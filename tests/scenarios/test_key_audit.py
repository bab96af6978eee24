"""The scrub and `cluster verify` check each index of keys against its log, on the simulated cluster."""

import errno
from unittest.mock import patch

import pytest
import trio

from quorumlog import PositionConflict
from quorumlog.partitions.storage.file_cache import CachedFile
from quorumlog.partitions.storage.key_files import RunWriter
from quorumlog.partitions.storage.key_runs import rows_of
from tests.simulation.cluster import simulated

from .damage import QUICK, read, verify

# The index has a file for each of the first three records, which are of keys a, b and a. These change the third.
DAMAGE = {
    "a record vanishes": lambda disk, run: rewrite(disk, run, []),
    "a key is renamed": lambda disk, run: rewrite(disk, run, rows_of([b"c"], 2)),
    "a record moves": lambda disk, run: rewrite(disk, run, rows_of([b"a"], 1)),
    "a row is zeroed": lambda disk, run: disk.rot(run.file.path).write(16, bytes(24)),
    "the summary is cut short": lambda disk, run: disk.rot(run.file.path).truncate(50),
    "the file is deleted": lambda disk, run: disk.remove(run.file.path),
}
SAVED = (("partitions.records.indexer._SAVE_BYTES", 1), ("partitions.records.indexer._STEP_BYTES", 1))
SMALL_STEPS = (*SAVED, ("partitions.records.key_audit._STEP_ROWS", 2), ("partitions.records.key_audit._STEP_BYTES", 1))


async def fill(cluster, log):
    await log.create_topic("t", index_keys=True)
    for number in range(4):
        await log.append("t", b"%d" % number, key="ab"[number % 2])
    await trio.sleep(2 * cluster.timeout_s)


def rewrite(disk, run, rows):
    """With good checksums, so that no use of the index notices."""
    disk.rot(run.file.path).truncate(0)
    RunWriter(CachedFile(run.file._cache, run.file.path), run.start_position, run.end_position, 1).write(
        rows, last=True
    )


def spoil(cluster, broker, damage):
    DAMAGE[damage](cluster[broker].disk, cluster.records(cluster.partition_id("t"), broker).indexer.view.runs[2])


async def assert_right(log):
    assert await read(log, key="a") == [b"0", b"2"]
    with pytest.raises(PositionConflict) as conflict:
        await log.append("t", b"late", key="a", expected_version=1)
    assert conflict.value.actual == 2


@pytest.mark.parametrize("damage", DAMAGE)
@simulated(brokers=1, raft=QUICK, refereed=False, constants=SMALL_STEPS)
async def test_verify_finds_a_damaged_index_and_has_it_made_again(cluster, damage):
    async with cluster.client() as log:
        await fill(cluster, log)
        with patch.object(cluster.referee, "check_job_error"):
            spoil(cluster, 1, damage)
            findings = await verify(cluster)
        assert findings.notes == ["the index of keys of t/0 on broker 1 was damaged, and is made again from the log"]
        await assert_right(log)
        findings = await verify(cluster)
        assert findings.notes == findings.uncompared == []


@simulated(raft=QUICK, refereed=False, constants=SAVED)
async def test_scrub_finds_a_damaged_index_on_a_follower(cluster):
    async with cluster.client() as log:
        await fill(cluster, log)
        with patch.object(cluster.referee, "check_job_error"):
            spoil(cluster, 2, "a record vanishes")
            await cluster.until(lambda: cluster[2].node.disk_maintenance.counters.damage_found)
        cluster[1].kill()
        await cluster.until(lambda: cluster.leader(cluster.partition_id("t")) == 2)
        await assert_right(log)


@simulated(brokers=1, raft=QUICK, constants=SAVED)
async def test_read_that_meets_a_damaged_index_has_it_made_again(cluster):
    async with cluster.client() as log:
        await fill(cluster, log)
        spoil(cluster, 1, "a row is zeroed")
        await assert_right(log)


@simulated(raft=QUICK, constants=SMALL_STEPS)
async def test_index_that_grows_while_it_is_checked_is_found_intact(cluster):
    async def load():
        for number in range(6, 40):
            await log.append("t", b"%d" % number, key=[b"", b"a", b"z" * 40, None][number % 4])

    async with cluster.client() as log, trio.open_nursery() as tasks:
        await fill(cluster, log)
        tasks.start_soon(load)
        for _ in range(2):
            findings = await verify(cluster)
            assert findings.notes == findings.uncompared == []


@simulated(brokers=1, raft=QUICK, constants=SAVED)
async def test_scrub_and_verify_read_past_the_page_cache(cluster):
    async with cluster.client() as log:
        await fill(cluster, log)
    counters = cluster[1].node.disk_maintenance.counters
    passes = counters.scrub_passes
    for check in (lambda: verify(cluster), lambda: cluster.until(lambda: counters.scrub_passes > passes + 1)):
        with patch.object(cluster[1].disk, "evict") as evict:
            await check()
        assert {call.args[0].suffix for call in evict.call_args_list} == {".log", ".snapshot", ".index", ".run"}


@simulated(brokers=1, raft=QUICK)
async def test_verify_says_that_an_index_which_cannot_be_opened_was_not_checked(cluster):
    async with cluster.client() as log:
        await fill(cluster, log)
        index = cluster.records(cluster.partition_id("t"), 1).indexer._index
        with (
            patch.object(index, "open", side_effect=OSError(errno.EMFILE, "Too many open files")),
            patch.object(cluster.referee, "check_job_error"),
        ):
            [line] = (await verify(cluster)).uncompared
        assert "its index of keys is being made, or cannot be read" in line
