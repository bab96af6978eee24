"""A backup outlasts rot in its own files, and a mistake on the cluster."""

import os
import re
import shlex
import time

import pytest

from quorumlog.tools.backup.dropped import KEEP_DAYS
from tests.processes.support import call, values, wait_until

from .conftest import empty
from .test_commands import contents, directory, do, files, fill, flip, outgrow, refused

__all__ = ["directory", "do", "refused"]  # fixtures

pytestmark = pytest.mark.thorough


def rot(path):
    path.write_bytes(flip(path.read_bytes()))


def copies(directory):
    return list(directory.glob("dropped/*"))


@pytest.mark.parametrize("damage", [rot, os.unlink, lambda path: os.truncate(path, 20)])
def test_damaged_file_is_fetched_again(log, do, directory, damage):
    for _ in range(2):
        fill(log)
        do("backup")
    whole = files(directory / "records")
    damage(path := min(whole))
    assert re.search(f"warning: {re.escape(str(path))} .+ fetched again", do("backup"))
    assert files(directory / "records") == whole
    assert "is whole: 10 records" in do("backup", "--check")


def test_damaged_file_that_retention_has_cut_into_is_fetched_from_the_new_start(log, do, directory):
    fill(log, count=30, segment_bytes=1024, retention_bytes=30_000)
    do("backup")
    rot(min(files(directory / "records")))
    wait_until(lambda: fill(log, count=1) or log.positions("t")[0].start)
    log.append("t", b"behind any trim that was under way")
    assert "fetched again" in do("backup")
    assert "is whole" in do("backup", "--check")


def test_damage_that_cannot_be_repaired_fails_the_run_but_keeps_no_new_record_out(log, do, refused, directory):
    fill(log, "gone")
    do("backup")
    [path] = files(directory / "records")
    rot(path)
    log.delete_topic("gone")
    fill(log, "new")
    assert f"{path} fails its checksum" in refused("backup")
    empty(log)
    assert "restored 5 records" in do("restore", "--topic", "new")


def test_topics_that_the_cluster_had_deleted_are_restored(log, do):
    fill(log, "a")
    fill(log, "b")
    before = contents(log)
    do("backup")
    log.delete_topic("a")
    do("backup")
    empty(log)
    assert "topic a had been deleted" in do("restore")
    assert contents(log) == before


def test_topic_that_was_made_again_empty_does_not_hide_the_old_one(log, do, refused):
    fill(log)
    do("backup")
    [old] = log.topics()
    log.delete_topic("t")
    log.create_topic("t")
    do("backup")
    empty(log)
    assert f"--topic {old.id} restores the 5 records" in refused("restore")
    assert "restored 5 records" in do("restore", "--topic", old.id)


def test_wrong_retention_does_not_empty_the_backup(log, do, refused, broker, directory):
    fill(log)
    before = contents(log)
    do("backup")
    log.alter_topic("t", retention_ms=1)
    wait_until(lambda: not values(log, "t"))
    do("backup")
    do("backup")
    empty(log)
    _, *command = shlex.split(re.search("`(.+)`", refused("restore"))[1])
    call(*command, server=broker.address)
    assert contents(log) == before


def test_kept_copy_is_checked_and_goes_when_it_is_old_or_pruned(log, do, refused, directory):
    fill(log, segment_bytes=1024)
    do("backup")
    outgrow(log, "t", 5)
    do("backup")
    [first] = copies(directory)
    rot(path := min(files(first / "records")))
    assert str(path) in refused("backup") and str(path) in refused("backup", "--check")
    os.utime(first / "manifest.json", (0, time.time() - (KEEP_DAYS + 1) * 24 * 3600))
    do("backup")
    assert copies(directory) == []

    for _ in range(4):  # as with a retention that is shorter than the time between runs
        outgrow(log, "t", log.positions("t")[0].end)
        do("backup")
    assert 1 <= len(copies(directory)) <= 2
    do("backup", "--prune")
    assert copies(directory) == []


def test_backup_is_for_its_owner_alone_also_in_a_directory_that_was_there(log, do, directory):
    directory.mkdir()
    directory.chmod(0o755)
    fill(log)
    do("backup")
    min(files(directory / "records")).chmod(0o644)
    fill(log)
    do("backup")
    assert [path for path in (directory, *directory.rglob("*")) if path.stat().st_mode & 0o077] == []
