"""Repair on a disk that fails in other ways too: sectors that cannot be read, syncs that fail, files that vanish."""

import errno
from unittest.mock import patch

import pytest
import trio
from msgspec.structs import replace

from quorumlog.partitions.storage.directory import StoredSnapshot
from quorumlog.protocol.limits import MAX_SOURCE_CHARACTERS, MAX_SOURCES
from tests.scenarios.failures.support import CALM
from tests.simulation.cluster import simulated
from tests.simulation.disk import SimulatedFile

from .damage import QUICK, contents, files, fill, flip, flip_record, problems, read, read_own_copy, value, verify
from .test_forced_recovery import recover
from .test_repair import BUSY_SCRUB, NO_SCRUB, are_alike


class BadSectors:
    """A read that touches one fails, until it has been written or its file has been replaced."""

    def __init__(self):
        self.left = []

    def add(self, machine, path, offset):
        self.left.append((machine.disk.rot(path), offset))

    def within(self, file, offset, size):
        return [it for it in self.left if it[0] is file._inode and offset <= it[1] < offset + size]


@pytest.fixture
def sectors():
    bad, read, write = BadSectors(), SimulatedFile.read, SimulatedFile.write

    def reading(file, offset, size):
        if bad.within(file, offset, size):
            raise OSError(errno.EIO, "Input/output error")
        return read(file, offset, size)

    def writing(file, offset, data):
        write(file, offset, data)
        for it in bad.within(file, offset, len(data)):
            bad.left.remove(it)

    with patch.object(SimulatedFile, "read", reading), patch.object(SimulatedFile, "write", writing):
        yield bad


def is_readable(sectors, machine, partition):
    return not any(machine.disk.inode(path) is it[0] for path in files(machine, partition) for it in sectors.left)


@pytest.mark.parametrize("restart", [False, True], ids=["scrub", "start"])
@pytest.mark.parametrize("offset", [3, 40], ids=["header", "frame"])
@pytest.mark.parametrize("suffix", [".log", ".snapshot", ".index"])
@simulated(raft=QUICK, constants=BUSY_SCRUB)
async def test_sector_that_cannot_be_read_is_written_again(cluster, sectors, suffix, offset, restart):
    async with cluster.client() as log:
        await fill(cluster, log, 6)
    partition, machine = cluster.partition_id("t"), cluster[3]
    good = contents(machine, partition)
    if restart:
        machine.kill()
    for path in files(machine, partition, suffix):
        sectors.add(machine, path, offset)
    machine.start()
    await cluster.until(lambda: is_readable(sectors, machine, partition) and 3 in cluster.replicas(partition), 10)
    assert contents(machine, partition) == good


@simulated(raft=QUICK, constants=NO_SCRUB)
async def test_reader_that_meets_a_bad_sector_gets_the_good_copy(cluster, sectors):
    async with cluster.client() as log:
        values = await fill(cluster, log)
    machine = cluster[1]
    sectors.add(machine, min(files(machine, cluster.partition_id("t"), ".log")), 500)
    async with cluster.client(timeout=3) as log:
        assert await read(log) == values


@pytest.mark.parametrize("restart", [False, True], ids=["running", "at start"])
@simulated(raft=QUICK, constants=NO_SCRUB)
async def test_copy_whose_sync_failed_is_written_again(cluster, restart):
    def fail_once(kind, path):
        if kind == "write" and path == damaged:
            machine.disk.observer = None
            machine.disk.fail_at(1, kind="sync")

    async with cluster.client() as log:
        values = await fill(cluster, log)
    partition, machine = cluster.partition_id("t"), cluster[3]
    damaged = flip_record(machine, partition, 15 if restart else 1)
    machine.disk.observer = fail_once
    if restart:
        machine.kill()
        await cluster.start()
    assert await read_own_copy(cluster, 3) == values
    await trio.sleep(10 * cluster.timeout_s)
    assert (machine.disk.injected, problems(machine, "damage")) == (1, [])
    assert machine.disk.inode(damaged).platter == contents(cluster[1], partition)[damaged.name]


@simulated(raft=QUICK, constants=NO_SCRUB)
async def test_verify_does_not_take_an_open_file_for_one_on_the_disk(cluster):
    async with cluster.client() as log:
        await fill(cluster, log, 6)
    partition, machine = cluster.partition_id("t"), cluster[3]
    path = min(files(machine, partition, ".log"))
    machine.disk.rot(path)
    machine.disk.remove(path)
    findings = await verify(cluster)
    assert (findings.differences, findings.uncompared) == ([], [])
    assert are_alike(cluster, partition)


@simulated(brokers=1, raft=QUICK)
async def test_fault_that_passes_costs_no_entry_that_the_mark_has_yet_to_cover(cluster, sectors):
    async with cluster.client() as log:
        values = await fill(cluster, log, 2)
        await log.append("t", value(2))
        machine, partition = cluster[1], cluster.partition_id("t")
        machine.cut_power()
    [(path, data)] = files(machine, partition, ".log").items()
    sectors.add(machine, path, len(data) - 1)
    machine.start()
    await trio.sleep(20 * cluster.timeout_s)
    sectors.left.clear()
    assert await read_own_copy(cluster, 1) == [*values, value(2)]


@simulated(raft=CALM, refereed=False)
async def test_forced_recovery_destroys_no_record_that_lies_behind_damage(cluster):
    async with cluster.client() as log:
        values = await fill(cluster, log, segment_bytes=None)
    partition = cluster.partition_id("t")
    for machine in cluster.machines:
        machine.kill()
    for number in (1, 2):
        flip_record(cluster[3], partition, number)
    cluster[3].start()
    await trio.sleep(3)
    async with cluster.client(only=3) as log:
        await recover(log)
        assert await read(log) == values[:1]
    stored = b"".join(cluster[3].disk.files().values())
    assert [number for number in range(3, 16) if value(number) not in stored] == []


@pytest.mark.thorough
@simulated(raft=CALM, constants=NO_SCRUB, refereed=False)
async def test_snapshot_larger_than_a_frame_is_repaired_and_cuts_no_link(cluster):
    async with cluster.client() as log:
        await fill(cluster, log, 6)
    partition = cluster.partition_id("t")
    for replica in cluster.replicas(partition).values():  # as many sources with long names would make it
        large = replace(replica.journal.read_snapshot(5), state=bytes(MAX_SOURCES * MAX_SOURCE_CHARACTERS))
        replica.journal.directory.save_snapshot(StoredSnapshot(large, replaces_log=False))
    flip(cluster[3], sorted(files(cluster[3], partition, ".snapshot"))[1], 100)
    session = cluster[3].node.mesh._links[1].session
    findings = await verify(cluster)
    assert session.ended_because is None
    assert (findings.differences, findings.uncompared) == ([], [])
    assert contents(cluster[3], partition) == contents(cluster[1], partition)


@simulated(brokers=1, raft=QUICK, constants=NO_SCRUB)
async def test_only_replica_forgets_no_source_over_a_read_error_that_passes(cluster, sectors):
    machine, relay = cluster[1], {"source": "relay", "sequence": 1}
    async with cluster.client() as log:
        await log.create_topic("t")
        for number in range(4):
            await log.append("t", value(number), **(relay if number == 1 else {}))
        await trio.sleep(cluster.timeout_s)
        [(path, data)] = files(machine, cluster.partition_id("t"), ".log").items()
        machine.kill()
        sectors.add(machine, path, data.index(value(1)[:5]))
        machine.start()
        await cluster.until(lambda: machine.node and problems(machine, "damage"))
        await trio.sleep(3 * cluster.timeout_s)
        sectors.left.clear()
        assert (await log.append("t", value(1), **relay)).duplicate
