"""The scrub and `cluster verify` check each index of keys against its log, on the simulated cluster."""

import sqlite3
from contextlib import closing
from unittest.mock import patch

import pytest
import trio

from quorumlog import PositionConflict
from tests.simulation.cluster import simulated

from .damage import QUICK, read, verify

# The first three leave the key consistent with itself, so that no use of the index notices.
DAMAGE = {
    "a key vanishes": "DELETE FROM records WHERE key = x'61'; DELETE FROM summaries WHERE key = x'61'",
    "a key goes back": """DELETE FROM records WHERE position = 4;
        UPDATE summaries SET version = 2, checksum = 2, newest = 2 WHERE key = x'61'""",
    "a key is renamed": """UPDATE records SET key = x'63' WHERE key = x'61';
        UPDATE summaries SET key = x'63' WHERE key = x'61'""",
    "a version": "UPDATE summaries SET version = 7 WHERE key = x'62'",
    "a link": "UPDATE records SET previous = 1 WHERE position = 4",
    "a type": "UPDATE records SET key = 'a' WHERE position = 2",
}
SMALL_STEPS = (("partitions.records.key_audit._STEP_ROWS", 2), ("partitions.records.key_audit._STEP_BYTES", 1))


async def fill(cluster, log):
    await log.create_topic("t", index_keys=True)
    for number in range(6):
        await log.append("t", b"%d" % number, key="ab"[number % 2])
    await trio.sleep(2 * cluster.timeout_s)


def spoil(cluster, broker, script):
    """The file changes, and the broker's open database does not, as when SQLite has the pages in its cache."""
    images = cluster[broker].key_indexes.images[cluster.replicas(cluster.partition_id("t"))[broker].journal.path]
    with closing(sqlite3.connect(":memory:")) as database:
        database.deserialize(images[-1])
        database.executescript(f"PRAGMA locking_mode=EXCLUSIVE; {script}; PRAGMA wal_checkpoint")
        images.append(database.serialize())


async def assert_right(log):
    assert await read(log, key="a") == [b"0", b"2", b"4"]
    with pytest.raises(PositionConflict) as conflict:
        await log.append("t", b"late", key="a", expected_version=2)
    assert conflict.value.actual == 3


@pytest.mark.parametrize("damage", DAMAGE)
@simulated(brokers=1, raft=QUICK, refereed=False, constants=SMALL_STEPS)
async def test_verify_finds_a_damaged_index_and_has_it_made_again(cluster, damage):
    async with cluster.client() as log:
        await fill(cluster, log)
        with patch.object(cluster.referee, "check_job_error"):
            spoil(cluster, 1, DAMAGE[damage])
            findings = await verify(cluster)
        assert findings.notes == ["the index of keys of t/0 on broker 1 was damaged, and is made again from the log"]
        await assert_right(log)
        findings = await verify(cluster)
        assert findings.notes == findings.uncompared == []


@simulated(raft=QUICK, refereed=False)
async def test_scrub_finds_a_damaged_index_on_a_follower(cluster):
    async with cluster.client() as log:
        await fill(cluster, log)
        with patch.object(cluster.referee, "check_job_error"):
            spoil(cluster, 2, DAMAGE["a key goes back"])
            await cluster.until(lambda: cluster[2].node.disk_maintenance.counters.damage_found)
        cluster[1].kill()
        await cluster.until(lambda: cluster.leader(cluster.partition_id("t")) == 2)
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


@simulated(brokers=1, raft=QUICK)
async def test_scrub_and_verify_read_past_the_page_cache(cluster):
    async with cluster.client() as log:
        await fill(cluster, log)
    counters = cluster[1].node.disk_maintenance.counters
    passes = counters.scrub_passes
    for check in (lambda: verify(cluster), lambda: cluster.until(lambda: counters.scrub_passes > passes + 1)):
        with patch.object(cluster[1].disk, "evict") as evict:
            await check()
        assert {call.args[0].suffix for call in evict.call_args_list} == {".log", ".snapshot", ".index", ".db"}


@simulated(brokers=1, raft=QUICK)
async def test_verify_says_that_an_index_which_cannot_be_opened_was_not_checked(cluster):
    async with cluster.client() as log:
        await fill(cluster, log)
        index = cluster.records(cluster.partition_id("t"), 1).indexer._index
        with (
            patch.object(index, "open", side_effect=sqlite3.OperationalError("disk I/O error")),
            patch.object(cluster.referee, "check_job_error"),
        ):
            [line] = (await verify(cluster)).uncompared
        assert "its index of keys is being made, or cannot be read" in line
