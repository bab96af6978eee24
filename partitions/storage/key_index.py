"""Where each key's records are in one replica's log. It can be rebuilt from the log, so commits are not synced.

It holds committed records only. It may be behind the replica, or after a power cut ahead of it.

SQLite does not notice a corrupt value, and a wrong version would let two conditional appends both succeed. So each key
has a summary in a second table, and a lookup fails unless the key's records agree with it. A long history is compared
with its summary only once, so each record also names the key's previous record, and reads check that chain.
"""

import hashlib
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from sqlite_utils import Database

from .permissions import connect_privately

FILE_NAME = "keys.db"
FORMAT_VERSION = 1

_DIGEST_BYTES = 32
MODULUS = 1_000_003  # a prime, so that a change to any one byte of a position shows in a sum that cannot overflow
_LONG_HISTORY = 128  # records; a key with more is summed once, and its version remembered
_MAX_CHECKED_KEYS = 100_000
_TABLES = [
    "CREATE TABLE records (key BLOB, position INTEGER, previous INTEGER, PRIMARY KEY (key, position)) WITHOUT ROWID",
    "CREATE TABLE summaries (key BLOB PRIMARY KEY, version INTEGER, checksum INTEGER, newest INTEGER) WITHOUT ROWID",
    "CREATE TABLE progress (end_position INTEGER, complement INTEGER)",
]
_ADD_RECORD = "INSERT INTO records VALUES (?1, ?2, coalesce(?3, (SELECT newest FROM summaries WHERE key = ?1), -1))"
# SQLite trusts the order of its rows, so a search for a key can give rows that are not that key's.
_SUMMARISE = f"""
SELECT count(*), total(+key IS :key AND typeof(position) = 'integer'), coalesce(sum(position % {MODULUS}), 0)
FROM records WHERE key = :key
"""


def short_key(key: bytes) -> bytes:
    """Long keys go by their digest, which is longer than any key that is kept as it is."""
    return key if len(key) < _DIGEST_BYTES else hashlib.sha256(key).digest()


class OpenIndexes:
    """Bounds a process's open indexes, each of which holds two files and a cache, by closing the longest idle."""

    def __init__(self, max_idle: int, max_cache_bytes: int) -> None:
        self.max_cache_bytes = max_cache_bytes
        self._max_idle = max_idle
        self._idle: dict[KeyIndex, None] = {}
        self._closing: set[KeyIndex] = set()
        self._changed = threading.Condition()

    def new_index(self, directory: PurePath) -> "KeyIndex":
        return KeyIndex(directory, self)

    def acquire(self, index: "KeyIndex") -> None:
        """Take the index off the idle list, so that no other thread closes it."""
        with self._changed:
            self._changed.wait_for(lambda: index not in self._closing)
            self._idle.pop(index, None)

    def release(self, index: "KeyIndex") -> None:
        """Put the index on the idle list, and close the oldest there if the list is too long."""
        with self._changed:
            self._idle[index] = None
            if len(self._idle) <= self._max_idle:
                return
            oldest = next(iter(self._idle))
            del self._idle[oldest]
            self._closing.add(oldest)
        try:
            with suppress(sqlite3.Error):  # its owner finds out when it opens it again
                oldest._close_database()
        finally:
            with self._changed:
                self._closing.remove(oldest)
                self._changed.notify_all()


class KeyIndex:
    """Methods block, run one at a time, and raise sqlite3.Error. After one, `discard` it."""

    def __init__(self, directory: PurePath, others: OpenIndexes | None = None) -> None:
        self.end_position = 0
        self._others = others
        self._path = Path(directory, FILE_NAME)
        self._opened: Database | None = None
        self._checked_versions: dict[bytes, int] = {}

    def open(self) -> None:
        """Before the first use, and again after each `release`."""
        if self._others:
            self._others.acquire(self)
        if self._opened is not None:
            return
        with ExitStack() as cleanup:
            database = Database(cleanup.enter_context(closing(self._connect())), execute_plugins=False)
            try:
                self.end_position = self._prepare(database)
            except UnicodeDecodeError:  # of SQLite's own message, which quotes the schema
                raise self.damaged("its schema") from None
            cleanup.pop_all()
        self._opened = database

    def add(self, records: Sequence[tuple[bytes, int]], end_position: int) -> None:
        """`records` has the short key and position of each keyed record between the old end position and the new."""
        database = self._database
        summaries: dict[bytes, tuple[bytes, int, int, int]] = {}
        rows = []
        for key, position in records:
            _, count, checksum, previous = summaries.get(key) or (key, 0, 0, None)
            rows.append((key, position, previous))
            summaries[key] = key, count + 1, checksum + position % MODULUS, position
        with database.atomic():
            database.conn.executemany(_ADD_RECORD, rows)
            database.conn.executemany(
                "INSERT INTO summaries VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET newest = excluded.newest,"
                " version = version + excluded.version, checksum = checksum + excluded.checksum",
                summaries.values(),
            )
            database.execute("UPDATE progress SET end_position = ?, complement = ?", [end_position, ~end_position])
        self.end_position = end_position
        for key in summaries.keys() & self._checked_versions.keys():
            self._checked_versions[key] += summaries[key][1]

    def version(self, key: bytes) -> int:
        return self._check(short_key(key))[0]

    def positions(self, key: bytes, start: int, end: int, limit: int) -> list[int]:
        return list(islice(self._walk(short_key(key), start, end), limit))

    def first_of_last(self, key: bytes, end: int, last: int) -> int:
        """The position of the first of the key's `last` records before `end`, or `end` if there are none."""
        key = short_key(key)
        newest = "SELECT position FROM records WHERE key = ? AND position < ? ORDER BY 1 DESC LIMIT ?"
        query = f"SELECT coalesce(CAST(min(position) AS INTEGER), ?), count(*) FROM ({newest})"
        start, count = self._database.execute(query, [end, key, end, last]).fetchone()
        walk = self._walk(key, start if count == last else 0, end)
        first = next(walk, end)
        if (first < end) + sum(1 for _ in walk) != count:
            raise self.damaged("a key's last records")
        return first

    def rows_after(self, key: bytes, position: int, limit: int) -> list[tuple[Any, Any, Any]]:
        """Each record's short key, position and previous position, unchecked."""
        query = "SELECT key, position, previous FROM records WHERE (key, position) > (?, ?) ORDER BY 1, 2 LIMIT ?"
        return self._database.execute(query, [key, position, limit]).fetchall()

    def summary(self, key: bytes) -> Any:
        """The short key's version, checksum and newest position, unchecked. None if it has no records."""
        query = "SELECT version, checksum, newest FROM summaries WHERE key = ?"
        return self._database.execute(query, [key]).fetchone()

    def damaged(self, part: str) -> sqlite3.DatabaseError:
        return sqlite3.DatabaseError(f"{self._path} is damaged in {part}")

    def release(self) -> None:
        """Until the next `open`, it may be closed to make room for another index."""
        if self._others and self._opened is not None:
            self._others.release(self)

    def close(self) -> None:
        if self._others:
            self._others.acquire(self)
        self._close_database()

    def discard(self) -> None:
        """The next `open` starts from nothing."""
        self.end_position = 0
        self.close()
        self._remove()

    def _close_database(self) -> None:
        database, self._opened = self._opened, None
        self._checked_versions.clear()
        if database is not None:
            database.close()

    @property
    def _database(self) -> Database:
        assert self._opened is not None
        return self._opened

    def _prepare(self, database: Database) -> int:
        """Returns the end position."""
        for pragma in ("locking_mode=EXCLUSIVE", "journal_mode=WAL", "synchronous=NORMAL"):
            database.execute(f"PRAGMA {pragma}").fetchall()
        if self._others:  # it covers the caches of all databases together
            database.execute(f"PRAGMA soft_heap_limit={self._others.max_cache_bytes}").fetchall()
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version == 0:
            first = ["INSERT INTO progress VALUES (0, ~0)", f"PRAGMA user_version={FORMAT_VERSION}"]
            database.executescript(";".join(["BEGIN", *_TABLES, *first, "COMMIT"]))
        elif version != FORMAT_VERSION:
            raise sqlite3.DatabaseError(f"{self._path} has format version {version}")
        if [sql for (sql,) in database.execute("SELECT sql FROM sqlite_master ORDER BY rowid")] != _TABLES:
            raise self.damaged("its schema")
        match database.execute("SELECT end_position, complement FROM progress").fetchall():
            case [(int(end_position), complement)] if complement == ~end_position:
                return end_position
        raise self.damaged("its end position")

    def _walk(self, key: bytes, start: int, end: int) -> Iterator[int]:
        """The short key's positions. Each is yielded only once the next record, or the summary, has confirmed it."""
        _, newest = self._check(key)
        query = "SELECT position, previous, +key IS ?1 FROM records WHERE key = ?1 AND position >= ?2 ORDER BY 1"
        held = None
        for position, previous, is_own in self._database.execute(query, [key, start]):
            if not (is_own and type(position) is type(previous) is int):
                raise self.damaged("a record")
            if not (previous < start <= position if held is None else previous == held):
                raise self.damaged("the chain of a key's records")
            if held is not None:
                if held >= end:
                    return
                yield held
            held = position
        if not (newest < start if held is None else newest == held):
            raise self.damaged("the end of a key's records")
        if held is not None and held < end:
            yield held

    def _check(self, key: bytes) -> tuple[int, int]:
        """Returns the short key's version, and its newest position or -1."""
        execute = self._database.execute
        version, checksum, newest = self.summary(key) or (0, 0, None)
        # Another key's damaged row can misdirect a B-tree search. One that finds both ends of this key finds the rest.
        if execute("SELECT max(position) FROM records WHERE key = ?", [key]).fetchone() != (newest,):
            raise self.damaged("the order of its records")
        if self._checked_versions.get(key, version) != version:
            raise self.damaged("a key's version")
        if key not in self._checked_versions:
            if execute(_SUMMARISE, {"key": key}).fetchone() != (version, version, checksum):
                raise self.damaged("a key's records")
            if version > _LONG_HISTORY:
                if len(self._checked_versions) >= _MAX_CHECKED_KEYS:
                    self._checked_versions.clear()
                self._checked_versions[key] = version
        return int(version), -1 if newest is None else newest

    def _connect(self) -> sqlite3.Connection:
        return connect_privately(self._path)

    def _remove(self) -> None:
        for suffix in ("-wal", ""):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
