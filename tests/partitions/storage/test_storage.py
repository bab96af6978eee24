"""A broker's data directory: identity, creating and retiring replicas, votes, and the sync of the watermarks."""

from contextlib import suppress
from functools import partial
from itertools import count

import pytest
import trio
from trio.testing import MockClock, wait_all_tasks_blocked

from quorumlog.partitions.raft.entries import Member
from quorumlog.partitions.raft.writes import CompactLog, SaveSnapshot
from quorumlog.partitions.storage.disk import run_job
from quorumlog.partitions.storage.errors import Damaged, LostState, StorageError
from quorumlog.partitions.storage.incarnations import incarnation_of
from quorumlog.partitions.storage.local_disk import LocalDisk
from quorumlog.partitions.storage.metastore import Founding, Identity, Peer
from quorumlog.partitions.storage.sqlite_metastore import SqliteMetastore
from quorumlog.partitions.storage.storage import Storage
from quorumlog.runtime.clock import Clock
from tests.simulation.disk import SimulatedMetastore

from .harness import EVERYTHING, PARTITION, ROOT, Machine, append, entry, new_replica, snapshot

FOUNDING = Founding("c" * 32, (Peer(1, "d" * 32, "127.0.0.1:7460", 0),))


@pytest.fixture
def anyio_backend():
    return "trio", {"clock": MockClock(autojump_threshold=0)}


def hold_jobs(disk):
    """Jobs wait in the list until they are called."""
    held = []
    disk.scheduler = lambda run, done: held.append(lambda: done(run()))
    return held


@pytest.mark.anyio
class TestOnSimulatedDisk:
    async def test_identity_and_founding_outlive_a_power_cut(self):
        machine = Machine()
        await (await machine.open_storage()).save_founding(FOUNDING)
        machine.disk.power_cut()
        storage = await Storage.open(machine.disk, machine.metastore, ROOT, 1, "e" * 32)
        assert storage.identity == Identity(1, "d" * 32, FOUNDING, commits=1)

    async def test_another_brokers_directory_is_refused(self):
        machine = await Machine.with_replica()
        machine.stop()
        with pytest.raises(StorageError, match="/data belongs to broker 1, and this is broker 2"):
            await machine.open_storage(broker=2)

    async def test_replicas_without_a_metastore_are_set_aside_only_once_the_cluster_is_found(self):
        machine = await Machine.with_replica()
        machine.journal.write([append(1, 5)], 5)
        machine.stop()
        machine.metastore = SimulatedMetastore(machine.disk)
        before = machine.disk.files(ROOT / "replicas")
        storage = await Storage.open(machine.disk, machine.metastore, ROOT, 1, "e" * 32)
        assert "metastore is missing" in storage.state_loss
        assert machine.disk.files(ROOT / "replicas") == before
        await storage.save_founding(FOUNDING)
        [copy] = storage.aside
        assert list(machine.disk.files(copy.path).values()) == list(before.values())

    async def test_replica_without_a_watermark_has_forgotten(self):
        machine = await Machine.with_replica()
        machine.stop()
        machine.disk.remove(ROOT / "marks")
        with pytest.raises(LostState, match="/data/marks has no intact mark"):
            await machine.start()

    async def test_missing_replica_directory_is_damage(self):
        machine = await Machine.with_replica()
        machine.stop()
        for path in machine.replica_files():
            machine.disk.remove(path)
        machine.disk.remove_directory(path.parent)
        with pytest.raises(Damaged, match=f"{path.parent} is missing"):
            await machine.start()

    @pytest.mark.parametrize("name", ["unknown", f"{'a' * 32}-0-{'b' * 16}"])
    async def test_unknown_directory_is_listed_and_left(self, name):
        machine = await Machine.with_replica()
        machine.stop()
        stray = ROOT / "replicas" / name
        machine.disk.make_directory(stray)
        machine.disk.open(stray / "notes", create=True).write(0, b"mine")
        assert (await machine.open_storage()).strays == [stray]
        assert machine.disk.files(stray) == {stray / "notes": b"mine"}

    @pytest.mark.parametrize("witness", ["the marks", "a directory"])
    async def test_metastore_that_is_behind_makes_every_replica_a_stranger(self, witness):
        machine = Machine()
        storage, member = await machine.open_storage(), incarnation_of("d" * 32)
        await storage.save_founding(FOUNDING)
        earlier = storage.identity
        [row] = await storage.create_replicas([new_replica(incarnation=member)])
        storage.open_journal(row, lambda _: None, lambda _: None)[0].write([append(1, 5)], 5)
        assert not storage.has_lost(PARTITION, member)
        machine.disk.kill()
        if witness == "the marks":
            machine.metastore._identity = earlier
        else:
            machine.metastore._rows.clear()
        storage = await Storage.open(machine.disk, machine.metastore, ROOT, 1, "e" * 32)
        assert storage.identity.disk_id == "e" * 32 and storage.has_lost(PARTITION, member)
        assert [copy.partition for copy in storage.aside] == [PARTITION]

    async def test_retired_replica_leaves_a_tombstone_and_frees_its_files_and_slot(self):
        machine = await Machine.with_replica()
        machine.journal.write([append(1, 5)], 5)
        machine.journal.close()
        await machine.storage.retire_replicas([PARTITION])
        assert machine.storage.replicas[PARTITION].retired
        assert machine.disk.names(ROOT / "replicas") == []

        (row,) = await machine.storage.create_replicas([new_replica(incarnation=8)])
        assert (row.slot, row.retired) == (0, False)
        machine.disk.power_cut()
        await machine.start()
        assert machine.recovered_log().entries == []

    async def test_member_cannot_be_made_twice(self):
        machine = await Machine.with_replica()
        with pytest.raises(ValueError, match="retire it first"):
            await machine.storage.create_replicas([new_replica(incarnation=8)])
        with pytest.raises(ValueError, match="two were asked for"):
            await machine.storage.create_replicas([new_replica(1), new_replica(1)])
        machine.journal.close()
        await machine.storage.retire_replicas([PARTITION])
        with pytest.raises(ValueError, match="cannot return"):
            await machine.storage.create_replicas([new_replica()])

    async def test_creation_on_a_full_disk_fails_and_can_be_tried_again(self):
        machine = Machine()
        storage = await machine.open_storage()
        machine.disk.full = True
        with pytest.raises(StorageError, match=r"cannot create replicas .*No space"):
            await storage.create_replicas([new_replica()])
        assert storage.replicas == {}
        machine.disk.full = False
        await storage.create_replicas([new_replica()])
        machine.open_journal()
        assert machine.restored == [snapshot(0, 0)]

    @pytest.mark.parametrize("stop", ["power_cut", "kill"])
    @pytest.mark.parametrize("seed", range(4))
    async def test_crash_at_each_operation_of_first_start_and_creation_makes_all_replicas_or_none(self, seed, stop):
        wanted = [new_replica(0), new_replica(1)]
        outcomes = set()
        for nth in count(1):
            machine = Machine(seed * 1000 + nth)
            machine.disk.crash_at(nth)
            with suppress(StorageError):
                await (await machine.open_storage()).create_replicas(wanted)
            finished = machine.disk.fault_pending
            getattr(machine.disk, stop)()
            storage = await machine.open_storage()
            outcomes.add((finished, len(storage.replicas)))
            # The catalog may never want these again, so what was half made must not wait to be made whole.
            assert len(machine.disk.names(ROOT / "replicas")) == len(storage.replicas)
            assert storage.strays == []
            if not storage.replicas:
                await storage.create_replicas(wanted)
            machine.disk.power_cut()
            await machine.open_storage()
            for new in wanted:
                machine.open_journal(new.partition)
                assert machine.restored == [new.start]
            if finished:
                break
        assert outcomes == {(False, 0), (False, 2), (True, 2)}

    @pytest.mark.parametrize("seed", range(4))
    async def test_power_cut_at_each_operation_of_retirement_leaves_the_replica_whole_or_gone(self, seed):
        outcomes = set()
        for nth in count(1):
            machine = await Machine.with_replica(seed * 1000 + nth)
            written = append(1, 6, opens=[4])
            machine.journal.write([written, SaveSnapshot(snapshot(3))], 6)
            machine.journal.close()
            machine.disk.crash_at(nth)
            with suppress(StorageError):
                await machine.storage.retire_replicas([PARTITION])
            finished = machine.disk.fault_pending
            machine.disk.power_cut()
            retired = (await machine.open_storage()).replicas[PARTITION].retired
            outcomes.add((finished, retired))
            if retired:
                assert machine.disk.names(ROOT / "replicas") == []
            else:
                machine.open_journal()
                assert machine.recovered_log().entries == written.entries
            if finished:
                break
        assert outcomes == {(False, False), (False, True), (True, True)}

    async def test_replica_whose_deletion_failed_is_gone_before_its_successor_takes_its_row(self):
        machine = await Machine.with_replica()
        machine.journal.write([append(1, 5)], 5)
        machine.journal.close()
        machine.disk.fail_at(1, kind="remove")
        with pytest.raises(StorageError, match="delete replicas"):
            await machine.storage.retire_replicas([PARTITION])
        await machine.storage.create_replicas([new_replica(incarnation=8)])
        machine.disk.power_cut()
        assert (await machine.open_storage()).strays == []
        assert machine.disk.names(ROOT / "replicas") == [f"{PARTITION}-{8:016x}"]

    async def test_votes_that_arrive_during_a_transaction_share_the_next(self):
        machine = Machine()
        storage = await machine.open_storage()
        rows = await storage.create_replicas([new_replica(number) for number in range(20)])
        held, done = hold_jobs(machine.disk), []
        for row in rows:
            storage.save_vote(row.partition, 2, None, partial(done.append, row.slot))
        storage.save_vote(rows[5].partition, 3, Member(2, 9), partial(done.append, "again"))
        assert (len(held), done, storage.replicas[PARTITION].term) == (1, [], 0)
        held.pop()()
        assert (len(held), done) == (1, [0])
        held.pop()()
        assert (held, done) == ([], [*range(20), "again"])
        saved = machine.metastore.load()[1]
        assert saved == list(storage.replicas.values())
        assert [(row.term, row.vote) for row in saved[4:6]] == [(2, None), (3, Member(2, 9))]

    async def test_late_vote_neither_revives_a_retired_row_nor_reaches_its_successor(self):
        machine = await Machine.with_replica()
        machine.journal.close()
        storage, held, done = machine.storage, hold_jobs(machine.disk), []
        for change, retired in (
            (partial(storage.retire_replicas, [PARTITION]), True),
            (partial(storage.create_replicas, [new_replica(incarnation=8)]), False),
        ):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(change)
                await wait_all_tasks_blocked()
                while held:
                    if storage.replicas[PARTITION].retired != retired:
                        storage.save_vote(PARTITION, 5, Member(2, 9), partial(done.append, retired))
                    held.pop(0)()
                    await wait_all_tasks_blocked()
            (row,) = machine.metastore.load()[1]
            assert (row.retired, row.term, row.vote, done[-1]) == (retired, 0, None, retired)

    async def test_failed_vote_is_fatal_and_no_vote_is_confirmed_after_it(self):
        machine = await Machine.with_replica()
        done = []
        machine.disk.fail_at(1, kind="save")
        for term in (1, 2):
            machine.storage.save_vote(PARTITION, term, None, partial(done.append, term))
        with pytest.raises(StorageError, match="cannot write the metastore"):
            await machine.storage.run(Clock())
        with pytest.raises(StorageError, match="cannot write the metastore"):
            await machine.storage.save_founding(FOUNDING)
        assert done == []

    async def test_failed_sync_of_the_watermarks_is_fatal(self):
        machine = await Machine.with_replica()
        machine.journal.write([append(1, 1)], 0)
        machine.disk.fail_at(1, kind="sync")
        with pytest.raises(StorageError, match="cannot sync /data/marks"):
            await machine.storage.run(Clock())
        machine.storage.save_vote(PARTITION, 1, None, lambda: pytest.fail("a vote was confirmed"))
        assert machine.storage.replicas[PARTITION].term == 0

    async def test_watermarks_are_synced_within_100_ms_and_an_idle_disk_is_left_alone(self):
        machine = await Machine.with_replica()
        seen = []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(machine.storage.run, Clock())
            await wait_all_tasks_blocked()
            machine.journal.write([append(1, 1)], 1)
            deadline_s = trio.current_time() + 0.1
            machine.disk.observer = lambda kind, path: seen.append((kind, path, trio.current_time() <= deadline_s))
            await trio.sleep(10)  # of the mock clock
            nursery.cancel_scope.cancel()
        assert seen == [("sync", ROOT / "marks", True)]


def test_real_directory_serves_readers_on_threads_while_it_is_written_and_compacted(tmp_path):
    disk, last_index = LocalDisk(), 120

    def expected(index):
        return entry(index, opens=index % 10 == 1, size=9000)

    async def open_storage():
        return await Storage.open(disk, SqliteMetastore(tmp_path / "metastore.db"), tmp_path, 1, "d" * 32)

    async def main():
        storage = await open_storage()
        (row,) = await storage.create_replicas([new_replica()])
        journal, _ = storage.open_journal(row, id, id)
        commit_index, entries_read = 0, 0

        async def read(lag):
            nonlocal entries_read
            while True:
                first, last = max(1, commit_index - lag), commit_index
                found = await run_job(disk, partial(journal.read_entries, first, last, EVERYTHING))
                assert found == [expected(index) for index in range(first, first + len(found))]
                assert found or first > last or first < journal.segments[0].first_index
                entries_read += len(found)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(storage.run, Clock())
            for lag in (0, 5, 15):
                nursery.start_soon(read, lag)
            for index in range(1, last_index + 1):
                changes = [append(index, index, opens=range(1, last_index, 10), size=9000)]
                if index % 10 == 1:
                    changes += [SaveSnapshot(snapshot(index - 1)), CompactLog(max(0, index - 11))]
                await run_job(disk, partial(journal.write, changes, index))
                commit_index = index
            nursery.cancel_scope.cancel()
        assert entries_read > 0
        journal.close()
        storage.close()

        storage, replayed = await open_storage(), []
        journal, recovered = storage.open_journal(row, id, replayed.append)
        assert (recovered.start_index, replayed) == (100, [expected(index) for index in range(111, 121)])
        journal.close()
        storage.close()

    trio.run(main)
