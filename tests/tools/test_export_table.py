"""What an export does to its file, and what it refuses to do."""

import base64
import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from quorumlog import PositionRange, QuorumlogError, Record, Topic
from quorumlog.tools import export_table
from quorumlog.tools.export_table import open_table

TOPIC = Topic("orders", "a" * 32, 2, 3, None, None, 1024)
RANGES = [PositionRange(0, 0, 9), PositionRange(1, 5, 9)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.db"


def record(position, value=b"v", key=None, headers=(), partition=0, timestamp=1):
    return Record("orders", partition, position, timestamp, key, value, headers, TOPIC.id)


def export(path, *records, topic=TOPIC, name=None):
    """The positions from which it began."""
    with open_table(path, name or topic.name, topic, RANGES) as table:
        began = table.checkpoint.positions
        table.add([replace(it, incarnation=it.incarnation.replace(TOPIC.id, topic.id)) for it in records])
    return began


def sql(path, query):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(query).fetchall()


def refusal(path, **options):
    """Why an export is refused, which must leave the file as it was."""
    before = path.read_bytes()
    with pytest.raises(QuorumlogError) as raised:
        export(path, record(7), **options)
    assert path.read_bytes() == before
    return str(raised.value)


def test_text_is_text_and_other_bytes_are_blobs_and_none_is_altered(path):
    texts = ["", " ", "007", "1.0", "1e999", "9" * 40, "null", "NaN", "\ufeffa\r\n", "Pāhala \U0001f30d\uffff"]
    texts.append('{"a": 1,  "a": 18446744073709551617.10}')
    blobs = [b"\0", b"a\0b", b"\xff", b"\xed\xa0\x80", "é".encode("utf-16")]
    sent = [*map(str.encode, texts), *blobs, None]
    export(path, *(record(n, data, key=data, timestamp=2**63 - 1) for n, data in enumerate(sent)))
    expected = [(2**63 - 1, cell, cell) for cell in [*texts, *blobs, None]]
    assert sql(path, "SELECT timestamp, key, value FROM orders ORDER BY position") == expected


def test_json_values_and_headers_can_be_queried(path):
    headers = (("v", b"1"), ("v", b"2"), ("", None), ("a\0", b"\0"), ("raw", b"\xff"))
    export(path, record(0, b'{"order": {"total": 12}}', headers=headers), record(1, b"not JSON"))
    assert sql(path, "SELECT json_extract(value, '$.order.total') FROM orders WHERE json_valid(value)") == [(12,)]
    assert sql(path, "SELECT json_extract(headers, '$[1].value') FROM orders ORDER BY position") == [("2",), (None,)]
    assert json.loads(sql(path, "SELECT headers FROM orders WHERE position = 0")[0][0]) == [
        {"name": "v", "value": "1"},
        {"name": "v", "value": "2"},
        {"name": "", "value": None},
        {"name": "a\0", "value": "\0"},
        {"name": "raw", "value_base64": base64.b64encode(b"\xff").decode()},
    ]


@pytest.mark.parametrize("name", ["select", "main.orders", "7", "-", "sqlite", "Orders", "x" * 249])
def test_table_has_the_topics_name(path, name):
    topic = replace(TOPIC, name=name)
    assert export(path, record(0), record(5, partition=1), record(1), topic=topic) == {0: 0, 1: 5}
    assert export(path, topic=topic) == {0: 2, 1: 6}
    assert (name,) in sql(path, "SELECT name FROM sqlite_master")
    assert sql(path, f'SELECT count(*) FROM "{name}"') == [(3,)]


def test_owner_may_delete_rows_and_add_columns(path):
    export(path, record(0))
    sql(path, "DELETE FROM orders")
    sql(path, "ALTER TABLE orders ADD COLUMN seen")
    assert export(path, record(1))[0] == 1
    assert sql(path, "SELECT position, seen FROM orders") == [(1, None)]


@pytest.mark.parametrize("change", ["DROP TABLE orders", "ALTER TABLE orders RENAME TO old"])
def test_export_begins_again_once_its_table_has_gone(path, change):
    export(path, record(0))
    sql(path, change)
    assert export(path, topic=replace(TOPIC, id="b" * 32)) == {0: 0, 1: 5}


def test_rows_and_positions_change_together_or_not_at_all(path):
    export(path, record(0))
    sql(path, """CREATE TRIGGER t BEFORE UPDATE ON "quorumlog exports" BEGIN SELECT RAISE(ABORT, 'no room'); END""")
    assert "(no room)" in refusal(path)


def test_second_export_at_once_stops_and_repeats_nothing(path):
    with pytest.raises(QuorumlogError, match="another export"), open_table(path, "orders", TOPIC, RANGES) as table:
        export(path, record(0))
        table.add([record(0), record(1)])
    assert sql(path, "SELECT position FROM orders") == [(0,)]


@pytest.mark.parametrize(
    ("topic", "words"),
    [
        (replace(TOPIC, id="b" * 32), "an earlier topic orders"),
        (replace(TOPIC, name="Orders", id="b" * 32), "holds topic orders, not Orders"),
        (replace(TOPIC, name="SQLite_x", id="b" * 32), "SQLite keeps names"),
    ],
)
def test_topic_whose_name_is_taken_needs_another_table(path, topic, words):
    export(path, record(0))
    assert words in (problem := refusal(path, topic=topic)) and "--table" in problem
    assert export(path, record(0), topic=topic, name="other") == {0: 0, 1: 5}
    assert export(path) == {0: 1, 1: 5}


@pytest.mark.parametrize(
    "statement",
    [
        "CREATE TABLE ORDERS (a)",
        "CREATE TABLE orders (partition, position, timestamp, key, value, headers)",
        "CREATE VIEW orders AS SELECT 1",
        "CREATE INDEX orders ON mine (a)",
    ],
)
def test_table_that_is_not_an_export_is_left_alone(path, statement):
    sql(path, "CREATE TABLE mine (a)")
    sql(path, statement)
    assert "not an export" in refusal(path)


def test_table_that_has_replaced_an_export_is_left_alone(path):
    export(path, record(0))
    sql(path, "DROP TABLE orders")
    sql(path, "CREATE TABLE orders (a)")
    assert "not an export" in refusal(path)


@pytest.mark.parametrize("content", [b"x", b"a,b\n", b"id,total\n" * 1000], ids=len)
def test_file_that_is_not_a_database_is_left_alone(path, content):
    path.write_bytes(content)
    assert "not a SQLite database" in refusal(path)


def test_damaged_database_is_left_alone(path):
    export(path, record(0))
    os.truncate(path, 5000)
    assert "malformed" in refusal(path)


def test_database_in_utf16_is_left_alone(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("PRAGMA encoding = 'UTF-16'; CREATE TABLE mine (a)")
    assert "UTF-16" in refusal(path)


@pytest.mark.parametrize("lock", ["BEGIN EXCLUSIVE", "BEGIN IMMEDIATE", "BEGIN; SELECT * FROM orders"])
def test_locked_file_is_named_and_loses_nothing(path, lock, monkeypatch):
    monkeypatch.setattr(export_table, "LOCK_WAIT_S", 0.01)
    export(path, record(0))
    with closing(sqlite3.connect(path)) as other, pytest.raises(QuorumlogError, match=r"out\.db locked"):
        other.executescript(lock)
        export(path, record(1))
    assert export(path, record(1))[0] == 1


def test_path_that_cannot_hold_a_database_is_named(tmp_path):
    with pytest.raises(QuorumlogError, match="its directory exists"):
        export(tmp_path / "absent" / "out.db")
    with pytest.raises(QuorumlogError, match="not a SQLite database"):
        export(tmp_path)


def test_name_that_sqlite_takes_for_no_file_is_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(Path(":memory:"), record(0))
    assert sql(tmp_path / ":memory:", "SELECT count(*) FROM orders") == [(1,)]


def test_rows_that_a_forced_recovery_lost_make_way_and_are_kept(path):
    export(path, record(0, b"kept"), record(1, b"lost"), record(5, b"other", partition=1))
    sql(path, 'ALTER TABLE "quorumlog exports" DROP COLUMN epoch')  # as 0.1.0 made it
    new = Record("orders", 0, 1, 1, None, b"new", (), f"{TOPIC.id}-77")
    export(path, record(2, b"lost too"), new)
    assert sql(path, "SELECT value FROM orders ORDER BY partition, position") == [("kept",), ("new",), ("other",)]
    assert sql(path, 'SELECT position, value FROM "orders lost"') == [(1, "lost"), (2, "lost too")]
    with open_table(path, "orders", TOPIC, RANGES) as table:
        assert str(table.checkpoint) == f"{TOPIC.id}.0-2-77.1-6"
