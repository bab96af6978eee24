"""An index of keys gives the right answer or raises IndexDamaged, whatever happens to its files."""

import errno
from contextlib import suppress
from pathlib import PurePath
from random import Random

import pytest

from quorumlog.partitions.storage import key_files, key_index
from quorumlog.partitions.storage.file_cache import FileCache
from quorumlog.partitions.storage.key_files import IndexDamaged
from quorumlog.partitions.storage.key_index import KeyIndex
from quorumlog.partitions.storage.key_runs import ROW, rows_of
from tests.simulation.disk import SimulatedDisk

ROOT = PurePath("/")
KEYS = [b"", b"a", b"b", b"long" * 100]
OWNERS = Random(1).choices([*KEYS, None], weights=[1, 2, 12, 1, 2], k=200)  # of each position


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(key_files, "_MIN_BLOCK_ROWS", 3)
    monkeypatch.setattr(key_index, "_MERGE_STEP_ROWS", 16)


@pytest.fixture
def disk():
    return SimulatedDisk(Random(1))


def opened(disk, committed_position=2**62):
    index = KeyIndex(disk, FileCache(disk), ROOT, committed_position)
    index.open()
    return index


def fill(index, owners=OWNERS, step=10):
    """Each step becomes a file."""
    while (position := index.view.end_position) < len(owners):
        keys = owners[position : position + step]
        index.add(rows_of(keys, position), position + len(keys))
        index.save()
        index.merge(len(keys))
    while index.merging:
        index.merge(0)


def check(view, owners=OWNERS, spans=((0, 200), (75, 125))):
    for key in [*KEYS, b"unused"]:
        held = [position for position, owner in enumerate(owners[: view.end_position]) if owner == key]
        assert view.version(key) == len(held)
        for start, end in spans:
            for limit in (0, 1, 7, 1000):
                assert view.positions(key, start, end, limit) == [n for n in held if start <= n < end][:limit]
                last = [n for n in held if n < end][::-1][:limit]
                assert view.first_of_last(key, end, limit) == min(last, default=end)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("seed", range(4))
def test_answers_are_right_in_memory_in_files_and_during_merges(disk, seed):
    random, index = Random(seed), opened(disk)
    while (position := index.view.end_position) < len(OWNERS):
        keys = OWNERS[position : position + random.choice([1, 1, 3, 9])]
        index.add(rows_of(keys, position), position + len(keys))
        if random.random() < 0.5:
            index.save()
        if random.random() < 0.5:
            index.merge(0)
        if random.random() < 0.05:
            index.close()
            index.open()
        check(index.view, spans=[sorted(random.choices(range(210), k=2))])


@pytest.mark.thorough
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("fault", ["kill", "power_cut", "failure"])
def test_fault_at_any_operation_leaves_a_sound_index_and_no_stray_file(fault):
    for nth in range(1, 10_000):
        disk = SimulatedDisk(Random(nth))
        index = opened(disk)
        (disk.fail_at if fault == "failure" else disk.crash_at)(nth)
        with suppress(OSError, IndexDamaged):
            fill(index, OWNERS[:90])
        if disk.fault_pending:
            break
        if fault != "failure":
            getattr(disk, fault)()
            index = opened(disk)
        check(index.view)
        fill(index, OWNERS[:120])
        check(index.view)
        index = opened(disk)
        assert index.view.end_position == 120
        assert len(disk.files()) == len(index.view.runs) + len(index._merges)
    assert nth > 100


@pytest.mark.usefixtures("small_blocks")
def test_every_changed_or_missing_byte_is_noticed(disk):
    fill(opened(disk), OWNERS[:10])
    [(path, good)] = disk.files().items()
    for at in range(len(good)):
        for bad in (good[:at], good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :]):
            disk.overwrite(path, bad)
            with pytest.raises(IndexDamaged):
                check(opened(disk).view)


def test_file_under_another_name_is_noticed(disk):
    fill(opened(disk), OWNERS[:20])
    first, second = disk.files()
    disk.overwrite(second, disk.files()[first])
    with pytest.raises(IndexDamaged, match="other positions"):
        opened(disk)


def test_only_what_follows_damage_is_made_again(disk):
    fill(index := opened(disk), OWNERS[:30])
    disk.overwrite(list(disk.files())[1], b"")
    with pytest.raises(IndexDamaged) as damage:
        index.reload()
    index.discard(damage.value.position)
    index.open()
    assert (index.view.end_position, len(disk.files())) == (10, 1)


def test_error_that_says_nothing_of_the_file_is_not_damage(disk):
    fill(opened(disk), OWNERS[:10])
    disk.fail_at(1, kind="open", code=errno.EMFILE)
    with pytest.raises(OSError, match="open files"):
        opened(disk)


def test_files_beyond_the_log_or_of_an_earlier_version_are_deleted(disk):
    fill(opened(disk), OWNERS[:30])
    disk.open(ROOT / "keys.db", create=True).close()
    disk.sync_directory(ROOT)
    assert opened(disk, committed_position=25).view.end_position == 20
    assert len(disk.durable_files(ROOT)) == 2


def test_merge_does_not_begin_without_room(disk):
    disk.free_bytes = 100
    fill(index := opened(disk))
    assert len(index.view.runs) == 20


def test_each_row_is_written_once_for_each_fourfold_growth_and_a_look_up_reads_a_block_of_each_run(disk):
    keys, written = [b"%032d" % number for number in range(63 * 500)], []
    disk.observer = lambda kind, path: kind == "rename" and written.append(len(disk.inode(path).cache))
    fill(index := opened(disk), keys, step=500)
    assert sum(written) < 3 * ROW.size * len(keys)
    assert len(index.view.runs) == 9
    before = disk.bytes_read
    assert index.view.positions(keys[777], 0, len(keys), 10) == [777]
    assert disk.bytes_read - before <= 9 * 128 * ROW.size
