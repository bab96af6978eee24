"""An index of keys gives the right answer or raises sqlite3.Error, upon which it is made again."""

import sqlite3
from contextlib import closing, contextmanager
from random import Random

import pytest

from quorumlog.partitions.storage.key_index import FILE_NAME, KeyIndex, short_key

KEYS = [b"", b"a", b"b", b"long" * 100]
OWNERS = Random(1).choices(KEYS, weights=[1, 2, 12, 1], k=400)  # of each position
RECORDS = [(short_key(key), position) for position, key in enumerate(OWNERS)]
STORED = 390

QUESTIONS = {
    "version": (lambda index, key: index.version(key), len),
    "positions": (lambda index, key: index.positions(key, 0, 400, 1000), list),
    "middle": (
        lambda index, key: index.positions(key, 150, 250, 1000),
        lambda held: [n for n in held if 150 <= n < 250],
    ),
    "last": (lambda index, key: index.first_of_last(key, 400, 3), lambda held: held[-3] if held else 400),
}


@pytest.fixture
def path(tmp_path):
    with closing(KeyIndex(tmp_path)) as index:
        index.open()
        index.add(RECORDS[:STORED], STORED)
    return tmp_path / FILE_NAME


def check_answers(directory, questions=QUESTIONS):
    with closing(KeyIndex(directory)) as index:
        index.open()
        check_open(index, questions)


def check_open(index, questions=QUESTIONS):
    assert index.end_position == STORED
    index.add(RECORDS[STORED:], len(RECORDS))
    for key in [*KEYS, b"unused"]:
        held = [position for position, owner in enumerate(OWNERS) if owner == key]
        for ask, expect in map(QUESTIONS.get, questions):
            assert ask(index, key) == expect(held)


@contextmanager
def in_use(directory):
    """Each key has been asked for, and then the pages have left SQLite's cache."""
    with closing(KeyIndex(directory)) as index:
        index.open()
        for key in KEYS:
            index.version(key)
        index._database.execute("PRAGMA shrink_memory")
        yield index


def test_index_goes_on_from_where_it_was_closed(path):
    check_answers(path.parent)


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize(
    "change",
    [
        "UPDATE summaries SET version = version - 1 WHERE key = x'62'",
        "DELETE FROM summaries WHERE key = x'61'",
        "DELETE FROM records WHERE position = 200",
        "UPDATE records SET key = x'63' WHERE position = 200",
        f"UPDATE records SET position = {OWNERS.index(b'b')} WHERE position = {OWNERS.index(b'a')}",
        "UPDATE records SET position = '' WHERE position = 0",
        "UPDATE progress SET end_position = 500",
        "UPDATE progress SET end_position = NULL",
        "DELETE FROM progress",
        "PRAGMA user_version = 2",
    ],
)
def test_changed_value_is_noticed(path, change, question):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(change)
    with pytest.raises(sqlite3.Error):
        check_answers(path.parent, [question])


LONG = [position for position, owner in enumerate(OWNERS) if owner == b"b"]


@pytest.mark.parametrize(
    ("change", "question"),
    [
        ("UPDATE summaries SET version = version - 1 WHERE key = x'62'", "version"),
        *((f"DELETE FROM records WHERE position = {LONG[n]}", "positions") for n in (0, 100)),
        (f"DELETE FROM records WHERE position = {min(n for n in LONG if n >= 150)}", "middle"),
        (f"UPDATE records SET position = {OWNERS.index(b'a')} WHERE position = {LONG[100]}", "positions"),
    ],
)
def test_long_history_that_changes_after_its_first_use_is_noticed(path, change, question):
    with in_use(path.parent) as index:
        index._database.executescript(change)
        with pytest.raises(sqlite3.DatabaseError, match="is damaged"):
            check_open(index, [question])


def test_last_records_are_not_counted_across_one_that_has_vanished(path):
    with in_use(path.parent) as index:
        index._database.executescript(f"DELETE FROM records WHERE position = {LONG[100]}")
        for last in (3, 101):
            with pytest.raises(sqlite3.DatabaseError, match="is damaged"):
                index.first_of_last(b"b", LONG[101], last)


def test_schema_that_is_not_text_is_noticed(path):
    path.write_bytes(path.read_bytes().replace(b"CREATE TABLE records", b"CREATE \xffABLE records"))
    with pytest.raises(sqlite3.Error):
        check_answers(path.parent)


@pytest.mark.thorough
@pytest.mark.parametrize("when", ["closed", "in use"])
def test_no_changed_byte_gives_a_wrong_answer(path, when):
    good, random, noticed = path.read_bytes(), Random(2), 0
    for at in random.sample([at for at, byte in enumerate(good) if byte], 500):
        KeyIndex(path.parent).discard()
        bad = good[:at] + bytes([good[at] ^ 1 << random.randrange(8)]) + good[at + 1 :]
        path.write_bytes(bad if when == "closed" else good)
        try:
            if when == "closed":
                check_answers(path.parent)
            else:
                with in_use(path.parent) as index:
                    path.write_bytes(bad)
                    check_open(index)
        except sqlite3.Error:
            noticed += 1
    assert noticed > 250
