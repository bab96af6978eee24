"""`quorumlog inspect`, on copies of a real broker's directory."""

import contextlib
import json
import random
import shutil
import sys
from types import SimpleNamespace

import pytest
import trio

from quorumlog.cli.app import main
from quorumlog.partitions.raft.entries import InitialEntry
from quorumlog.partitions.raft.writes import AppendToLog
from quorumlog.partitions.storage import group_commit
from quorumlog.partitions.storage.local_disk import LocalDisk, lock_directory
from quorumlog.partitions.storage.sqlite_metastore import SqliteMetastore
from quorumlog.partitions.storage.storage import Storage
from quorumlog.protocol.ids import PartitionId
from quorumlog.tools.inspection.survey import stopped
from quorumlog.tools.local_cluster import ProcessCluster
from tests.processes.support import connect, wait_until

VALUES = [b"%d %s" % (n, random.Random(n).randbytes(300).hex().encode()) for n in range(8)]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """As `kill -9` leaves it, with the metastore's log beside it."""
    with ProcessCluster(1) as cluster, connect(cluster.address) as log:
        topic = log.create_topic("orders", partitions=2, segment_bytes=1024)
        for value in VALUES:
            log.append("orders", value, partition=1)
        cluster_id = log.status().cluster_id
        path = tmp_path_factory.mktemp("inspect") / "data"

        def has_marked_its_commits():
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(shutil.Error):  # a snapshot was renamed meanwhile
                shutil.copytree(cluster.directory(1), path)
            with stopped(path) as directory:
                replicas = directory.report(directory.found).replicas
            return [it.end for it in replicas if it.topic == "orders" and not it.damage] == [0, 8]

        wait_until(has_marked_its_commits)
    return SimpleNamespace(path=path, topic_id=topic.id, cluster_id=cluster_id)


@pytest.fixture
def data(original, tmp_path):
    return shutil.copytree(original.path, tmp_path / "data")


@pytest.fixture
def segments(original, data):
    return sorted(data.glob(f"replicas/{original.topic_id}-1-*/*.log"))


@pytest.fixture
def inspect(data, monkeypatch, capfd):
    """Gives stdout and stderr, and checks that no file was touched."""

    def listing():
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in data.rglob("*")}

    def run(*flags, status=0):
        before = listing()
        monkeypatch.setattr(sys, "argv", ["quorumlog", "inspect", str(data), *flags])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it
        with pytest.raises(SystemExit) as ending:
            main()
        printed = capfd.readouterr()
        assert (ending.value.code or 0) == status, printed.err
        assert listing() == before
        return printed

    return run


def test_identity_replicas_and_segments_are_shown(inspect, original, segments):
    report = json.loads(inspect("--json").out)
    assert (report["broker"], report["cluster_id"], report["damage"]) == (1, original.cluster_id, [])
    assert [(it["topic"], it["partition"], it["start"], it["end"]) for it in report["replicas"]] == [
        ("(catalog)", 0, None, None),
        ("(groups)", 1, None, None),
        ("orders", 0, 0, 0),
        ("orders", 1, 0, 8),
    ]
    last = report["replicas"][-1]
    assert (last["term"], last["voted_for"], last["voters"]) == (1, 1, [1])
    assert [(it["file"], it["size_bytes"]) for it in last["segments"]] == [(s.name, s.stat().st_size) for s in segments]
    assert len(segments) > 2 and segments[1].name in inspect("--topic", "orders").out


def test_records_are_printed_as_read_prints_them(inspect):
    assert inspect("--topic", "orders", "--records") == (b"\n".join([*VALUES, b""]).decode(), "")
    lines = inspect("--topic", "orders", "--partition", "1", "--records", "--json").out.splitlines()
    assert [json.loads(line)["position"] for line in lines] == list(range(8))
    assert "has no replica of orders/2" in inspect("--topic", "orders", "--partition", "2", status=1).err


def test_corruption_is_named_and_the_other_records_are_still_printed(inspect, segments):
    segments[1].write_bytes(segments[1].read_bytes().replace(VALUES[2][:20], VALUES[2][:19] + b"!"))
    printed = inspect(status=1)
    assert str(segments[1]) in printed.err and printed.out.count("damaged") == 1
    values = inspect("--topic", "orders", "--records", status=1).out.encode().splitlines()
    assert values == VALUES[:2] + VALUES[4:]


@pytest.mark.parametrize("place", [0, 1, -1])
def test_missing_segment_is_damage(inspect, segments, place):
    segments[place].unlink()
    assert segments[place].parent.name in inspect(status=1).err


def test_missing_snapshot_is_damage(inspect, segments):
    snapshot = sorted(segments[0].parent.glob("*.snapshot"))[1]
    snapshot.unlink()
    assert f"{snapshot} is missing" in inspect(status=1).err


def test_copy_that_was_set_aside_is_a_stray_whose_records_can_be_had(inspect, segments):
    replica = segments[0].parent
    aside = replica.rename(f"{replica}.aside")
    printed = inspect(status=1)
    assert f"{replica} is missing" in printed.err and f"stray: {aside.name}" in printed.out
    assert inspect("--topic", aside.name, "--records").out.encode().splitlines() == VALUES


def test_missing_marks_are_damage(inspect, data):
    (data / "marks").unlink()
    assert str(data / "marks") in inspect(status=1).err


def test_torn_write_is_not_damage(inspect, segments):
    with segments[-1].open("ab") as file:
        file.write(b"half a frame")
    assert inspect().out.count("torn end") == 1


@pytest.mark.parametrize("contents", [None, b"not a database" * 100])
def test_records_can_be_had_without_a_metastore(inspect, data, contents):
    for path in data.glob("metastore.db*"):
        path.unlink()
    if contents:
        (data / "metastore.db").write_bytes(contents)
    assert str(data / "metastore.db") in inspect(status=1).err
    printed = inspect("--topic", "orders", "--records")
    assert printed.out.encode().splitlines() == VALUES and "from position 0 on" in printed.err


def test_directory_in_use_or_of_something_else_is_refused(inspect, data):
    with lock_directory(data):
        assert "in use by a broker: stop it" in inspect(status=1).err
    shutil.rmtree(data)
    assert "is not a broker's data directory" in inspect(status=1).err


def test_entries_that_a_crash_left_in_the_write_ahead_log_are_read(original, data, tmp_path, monkeypatch):
    monkeypatch.setattr(group_commit, "MAX_LONE_WRITES", 0)

    async def append_and_crash():
        storage = await Storage.open(LocalDisk(), SqliteMetastore(data / "metastore.db"), data, 1, "unused")
        journal, found = storage.open_journal(storage.replicas[PartitionId(original.topic_id, 1)], id, id)
        entry, written = InitialEntry(found.commit_index + 1, found.terms[-1].term), trio.Event()
        storage.group_commit.write(journal, [AppendToLog([entry])], entry.index, lambda _: written.set())
        await written.wait()
        shutil.copytree(data, tmp_path / "crashed")
        journal.close()
        storage.close()
        return entry.index

    def orders():
        with stopped(tmp_path / "crashed") as directory:
            return next(it for it in directory.report(directory.found).replicas if it.end == len(VALUES))

    index = trio.run(append_and_crash)
    assert (orders().segments[-1].last_index, orders().damage) == (index, [])
    (tmp_path / "crashed" / "segments.wal").unlink()
    assert f"it was durable up to index {index}" in orders().damage[0]
