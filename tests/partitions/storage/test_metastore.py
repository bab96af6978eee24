"""The metastore's contract, for the real one and the simulated one, and what only SQLite can get wrong."""

import sqlite3
from contextlib import closing
from itertools import product
from random import Random

import pytest
from msgspec.structs import replace

from quorumlog.partitions.raft.entries import Member
from quorumlog.partitions.storage.errors import Damaged, StorageError
from quorumlog.partitions.storage.metastore import Founding, Identity, Peer, ReplicaRow
from quorumlog.partitions.storage.sqlite_metastore import SqliteMetastore
from quorumlog.protocol.ids import PartitionId
from tests.simulation.disk import SimulatedDisk, SimulatedMetastore

IDENTITY = Identity(1, "d" * 32, Founding("c" * 32, (Peer(1, "d" * 32, "bücher.example:7460", 2),)))
ROWS = [ReplicaRow(PartitionId("a" * 32, number), 2**63 - 1, 4, number, 7, Member(2, 2**62)) for number in range(300)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metastore.db"


@pytest.fixture(params=["sqlite", "simulated"])
def reopen(request, path):
    simulated = SimulatedMetastore(SimulatedDisk(Random(0)))
    return lambda: closing(SqliteMetastore(path) if request.param == "sqlite" else simulated)


def save_then_run(path, statement):
    with closing(SqliteMetastore(path)) as metastore:
        metastore.save(IDENTITY, ROWS[:2])
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript(statement)


def test_new_metastore_is_empty(reopen):
    with reopen() as metastore:
        assert metastore.load() == (None, [])


def test_save_replaces_only_what_it_names(reopen):
    retired = replace(ROWS[0], vote=None, retired=True)
    with reopen() as metastore:
        metastore.save(Identity(1, "d" * 32), ROWS[::-1])
        metastore.save(IDENTITY, [])
        metastore.save(None, [retired])
    with reopen() as metastore:
        assert metastore.load() == (IDENTITY, [retired, *ROWS[1:]])


def test_save_that_fails_at_its_last_row_saves_nothing(path):
    refusal = f"WHEN NEW.key = '{ROWS[-1].partition}' BEGIN SELECT RAISE(ABORT, 'refused'); END"
    save_then_run(path, f"CREATE TRIGGER refuse BEFORE INSERT ON replicas {refusal}")
    with closing(SqliteMetastore(path)) as metastore:
        with pytest.raises(StorageError, match=f"cannot write {path}"):
            metastore.save(Identity(2, "e" * 32), ROWS)
        assert metastore.load() == (IDENTITY, ROWS[:2])


@pytest.mark.parametrize(
    "statement",
    [
        """UPDATE replicas SET value = replace(value, '"term":7', '"term":6')""",
        """UPDATE identity SET value = replace(value, '"broker":1', '"broker":3')""",
        "UPDATE replicas SET key = 'x' || key",
        "UPDATE replicas SET value = CAST(x'ff' AS TEXT)",
        "UPDATE replicas SET value = NULL",
    ],
)
def test_changed_row_fails_its_checksum(path, statement):
    save_then_run(path, statement)
    with closing(SqliteMetastore(path)) as metastore, pytest.raises(Damaged, match=f"{path} fails its checksum"):
        metastore.load()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"checksum", b"checksul"),
        (b"CREATE", b"CRE\xc1TE"),
        (b"tablereplicas", b"tableReplicas"),
        (str(ROWS[0].partition).encode(), b"b" + str(ROWS[0].partition).encode()[1:]),
    ],
    ids=["column", "not UTF-8", "table", "index"],
)
def test_flipped_bit_outside_the_rows_is_damage(path, old, new):
    save_then_run(path, "SELECT 1")
    before, _, after = path.read_bytes().rpartition(old)
    path.write_bytes(before + new + after)
    assert before
    with closing(SqliteMetastore(path)) as metastore, pytest.raises(Damaged, match=str(path)):
        metastore.load()


def test_flipped_bit_in_the_version_or_its_copy_is_damage(path):
    save_then_run(path, "SELECT 1")
    good = path.read_bytes()
    for at, bit in product([*range(60, 64), *range(68, 72)], range(8)):
        path.write_bytes(good[:at] + bytes([good[at] ^ 1 << bit]) + good[at + 1 :])
        with closing(SqliteMetastore(path)) as metastore, pytest.raises(Damaged, match=str(path)):
            metastore.load()


def test_newer_format_is_refused_by_name(path):
    save_then_run(path, "PRAGMA user_version=2; PRAGMA application_id=1")
    with closing(SqliteMetastore(path)) as metastore, pytest.raises(StorageError, match=f"{path} has format version 2"):
        metastore.load()


def test_file_that_is_not_a_database_is_damage_and_is_left(path):
    path.write_bytes(b"not a database" * 100)
    with closing(SqliteMetastore(path)) as metastore, pytest.raises(Damaged, match=str(path)):
        metastore.load()
    assert path.read_bytes() == b"not a database" * 100


def test_closed_metastore_stays_closed(path):
    metastore = SqliteMetastore(path)
    metastore.close()
    with pytest.raises(StorageError, match="is closed"):
        metastore.save(IDENTITY, [])
