"""Comparing the replicas, on the simulated cluster."""

from itertools import count

import pytest
import trio
from msgspec.structs import replace

from quorumlog.partitions.storage.directory import StoredSnapshot
from quorumlog.partitions.storage.frames import FileFrameWriter
from quorumlog.protocol.ids import CATALOG
from tests.simulation.cluster import simulated

from .damage import QUICK, files, fill, flip_record, value, verify


def forge(cluster, broker, partition, index):
    """Change an entry on one disk, with checksums to match."""
    journal = cluster.replicas(partition)[broker].journal
    first_index = max(it.first_index for it in journal.segments if it.first_index <= index)
    path, frames = journal.segment(first_index).file.path, FileFrameWriter()
    for entry in journal.read_entries(first_index, 1 << 40, 1 << 40):
        frames.add(entry.index, replace(entry, term=entry.term + 1) if entry.index == index else entry)
    frames.write(cluster[broker].disk.open(path), 16)


@simulated(raft=QUICK)
async def test_replicas_agree_under_load_after_kills_and_trims(cluster):
    async def load():
        for number in count(4):
            await log.append("t", value(number))
            await trio.sleep(0.05)

    async with cluster.client() as log, trio.open_nursery() as tasks:
        await fill(cluster, log, 4, retention_bytes=4000)
        tasks.start_soon(load)
        for broker in (1, 2, 1, 3):
            cluster[broker].kill()
            await trio.sleep(2 * cluster.timeout_s)
            await cluster.start()
            await cluster.until(lambda: len(cluster[broker].node.registry.running()) == 3)  # noqa: B023
            await cluster.until(lambda: all(len(it.node.cluster_view.alive()) == 3 for it in cluster.machines))
            findings = await verify(cluster)
            assert (findings.differences, findings.uncompared, findings.partitions) == ([], [], 3)
            assert findings.entries > 8
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize(
    ("what", "line"),
    [
        ("entry", "t/0 differs at index 10 (from position 7): broker 2 against brokers 1, 3"),
        ("catalog", "the catalog differs at index 3: broker 2 against brokers 1, 3"),
        ("snapshot", "t/0 differs in its snapshot at index 5: broker 2 against brokers 1, 3"),
    ],
)
@simulated(raft=QUICK)
async def test_difference_that_passes_its_checksums_is_named(cluster, what, line):
    async with cluster.client() as log:
        await fill(cluster, log)
    partition = cluster.partition_id("t")
    if what == "snapshot":
        journal = cluster.replicas(partition)[2].journal
        journal.directory.save_snapshot(StoredSnapshot(replace(journal.read_snapshot(5), state=b""), False))
    else:
        forge(cluster, 2, *((partition, 10) if what == "entry" else (CATALOG, 3)))
    assert (await verify(cluster)).differences == [line]


@simulated(raft=QUICK)
async def test_rot_is_mended_on_the_way_and_a_dead_broker_is_named(cluster):
    async with cluster.client() as log:
        await fill(cluster, log, 6)
    partition = cluster.partition_id("t")
    good = files(cluster[2], partition)
    flip_record(cluster[2], partition, 1)
    cluster[3].kill()
    findings = await verify(cluster)
    assert (findings.differences, files(cluster[2], partition)) == ([], good)
    labels = [
        line.partition(" on broker 3 could not be compared: it does not answer")[0] for line in findings.uncompared
    ]
    assert labels == ["the catalog", "the groups", "t/0"]
