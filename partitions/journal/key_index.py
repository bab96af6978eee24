"""Where each key's records are in one replica's log. It follows from the log, so it is never synced and may be lost.

It holds committed records only. It may be behind the replica, or after a power cut ahead of it.
"""

import hashlib
import sqlite3
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path, PurePath

from sqlite_utils import Database

FILE_NAME = "keys.db"
FORMAT_VERSION = 1

_DIGEST_BYTES = 32
_SCHEMA = """
CREATE TABLE records (key BLOB, position INTEGER, PRIMARY KEY (key, position)) WITHOUT ROWID;
CREATE TABLE versions (key BLOB PRIMARY KEY, version INTEGER) WITHOUT ROWID;
CREATE TABLE progress (end_position INTEGER);
INSERT INTO progress VALUES (0);
"""


def short_key(key: bytes) -> bytes:
    """Long keys go by their digest, which is longer than any key that is kept as it is."""
    return key if len(key) < _DIGEST_BYTES else hashlib.sha256(key).digest()


class KeyIndex:
    """Methods block, run one at a time, and raise sqlite3.Error. After one, `discard` it."""

    def __init__(self, directory: PurePath) -> None:
        self.end_position = 0
        self._path = Path(directory, FILE_NAME)
        self._opened: Database | None = None

    def open(self) -> None:
        if self._opened is not None:
            return
        with ExitStack() as cleanup:
            database = Database(cleanup.enter_context(closing(self._connect())), execute_plugins=False)
            for pragma in ("locking_mode=EXCLUSIVE", "journal_mode=WAL", "synchronous=NORMAL"):
                database.execute(f"PRAGMA {pragma}").fetchall()
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version == 0:
                database.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version={FORMAT_VERSION}; COMMIT;")
            elif version != FORMAT_VERSION:
                raise sqlite3.DatabaseError(f"{self._path} has format version {version}")
            (self.end_position,) = database.execute("SELECT end_position FROM progress").fetchone()
            cleanup.pop_all()
        self._opened = database

    def add(self, records: Sequence[tuple[bytes, int]], end_position: int) -> None:
        """Each record's short key and position, for all with a key from the old end up to the new."""
        database = self._database
        with database.atomic():
            database.conn.executemany("INSERT INTO records VALUES (?, ?)", records)
            database.conn.executemany(
                "INSERT INTO versions VALUES (?, ?) ON CONFLICT DO UPDATE SET version = version + excluded.version",
                Counter(key for key, _ in records).items(),
            )
            database.execute("UPDATE progress SET end_position = ?", [end_position])
        self.end_position = end_position

    def version(self, key: bytes) -> int:
        row = self._database.execute("SELECT version FROM versions WHERE key = ?", [short_key(key)]).fetchone()
        return int(row[0]) if row else 0

    def positions(self, key: bytes, start: int, end: int, limit: int) -> list[int]:
        query = "SELECT position FROM records WHERE key = ? AND position >= ? AND position < ? ORDER BY 1 LIMIT ?"
        return [position for (position,) in self._database.execute(query, [short_key(key), start, end, limit])]

    def first_of_last(self, key: bytes, end: int, last: int) -> int:
        """The position of the first of the key's `last` records before `end`, or `end` if there are none."""
        newest = "SELECT position FROM records WHERE key = ? AND position < ? ORDER BY 1 DESC LIMIT ?"
        (first,) = self._database.execute(
            f"SELECT min(position) FROM ({newest})", [short_key(key), end, last]
        ).fetchone()
        return end if first is None else int(first)

    def close(self) -> None:
        database, self._opened = self._opened, None
        if database is not None:
            database.close()

    def discard(self) -> None:
        """The next `open` starts from nothing."""
        self.end_position = 0
        self.close()
        self._remove()

    @property
    def _database(self) -> Database:
        assert self._opened is not None
        return self._opened

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self._path, check_same_thread=False)

    def _remove(self) -> None:
        for suffix in ("-wal", ""):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
