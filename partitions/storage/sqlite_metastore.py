"""The metastore in SQLite. Each row is JSON with a checksum, since SQLite does not notice a changed value."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TypeVar

import msgspec
from fastcrc import crc32
from sqlite_utils import Database

from .errors import Damaged, StorageError, disk_failure, newer_format
from .metastore import Identity, ReplicaRow
from .permissions import connect_privately

FORMAT_VERSION = 1

_COLUMNS = {"key": str, "value": str, "checksum": int}
_REPLACE = "REPLACE INTO {} (key, value, checksum) VALUES (?, ?, ?)"
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)

T = TypeVar("T")


class SqliteMetastore:
    """The file is opened on first use, so that making one of these does not block."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()  # `close` may come while a save is still running on its thread
        self._database: Database | None = None
        self._closed = False

    def load(self) -> tuple[Identity | None, list[ReplicaRow]]:
        with self._use("read") as database:
            # Reading the rows would miss damage to an index or to free space, which spoils later writes.
            if database.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
                raise Damaged(f"{self._path} fails SQLite's check of its integrity")
            if sorted(database.table_names()) != ["identity", "replicas"]:
                raise Damaged(f"{self._path} does not have the tables of a metastore")
            identities = self._read(database, "identity", Identity)
            rows = self._read(database, "replicas", ReplicaRow)
        return identities[0] if identities else None, sorted(rows, key=lambda row: row.partition)

    def save(self, identity: Identity | None, rows: Sequence[ReplicaRow]) -> None:
        with self._use("write") as database, database.atomic():
            # Plain SQL, since the table helpers read the schema and build their statement anew for each commit.
            if identity is not None:
                database.execute(_REPLACE.format("identity"), _stored("broker", identity))
            database.conn.executemany(_REPLACE.format("replicas"), [_stored(str(row.partition), row) for row in rows])

    def set_aside(self) -> None:
        with self._lock:
            if self._database is not None:
                self._database.close()
                self._database = None
            aside = next(name for n in count(1) if not Path(name := f"{self._path}.{n}.aside").exists())
            for suffix in ("", "-wal", "-shm"):  # SQLite discards a log that it finds beside a new database
                if (path := Path(f"{self._path}{suffix}")).exists():
                    path.rename(aside + suffix)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._database is not None:
                self._database.close()

    @contextmanager
    def _use(self, verb: str) -> Iterator[Database]:
        with self._lock:
            if self._closed:
                raise StorageError(f"{self._path} is closed: open the data directory again")
            try:
                self._database = self._database or self._connect()
                yield self._database
            except UnicodeDecodeError as error:  # SQLite's message quotes the damaged text
                raise Damaged(f"{self._path} has a damaged schema") from error
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                # The queries are fixed, so an error such as "no such column" means that the stored schema has changed.
                if code in _DAMAGE_CODES or (code == sqlite3.SQLITE_ERROR and verb == "read"):
                    raise Damaged(f"{self._path} is damaged ({error})") from error
                raise disk_failure(f"{verb} {self._path}", error) from error

    def _connect(self) -> Database:
        connection = connect_privately(self._path)
        try:
            database = Database(connection, execute_plugins=False)
            (version,) = database.execute("PRAGMA user_version").fetchone()
            # `application_id` is always the version less one, so that a corrupt version is not taken for a newer one.
            if version and database.execute("PRAGMA application_id").fetchone() != (version - 1,):
                raise Damaged(f"{self._path} has a damaged format version")
            if version > FORMAT_VERSION:
                raise newer_format(self._path, version, FORMAT_VERSION)
            # The checkpoint makes durable a commit that a killed process wrote and never synced.
            for pragma in ("synchronous=FULL", "fullfsync=ON", "journal_mode=WAL", "wal_checkpoint(FULL)"):
                database.execute(f"PRAGMA {pragma}").fetchall()
            if version == 0:
                with database.atomic():
                    database.table("identity").create(_COLUMNS, pk="key")
                    database.table("replicas").create(_COLUMNS, pk="key")
                    database.execute(f"PRAGMA user_version={FORMAT_VERSION}")
                    database.execute(f"PRAGMA application_id={FORMAT_VERSION - 1}")
        except BaseException:
            connection.close()
            raise
        return database

    def _read(self, database: Database, table: str, kind: type[T]) -> list[T]:
        values = []
        # As bytes, because a damaged row need not be UTF-8.
        query = f"SELECT rowid, CAST(key AS BLOB), CAST(value AS BLOB), checksum FROM {table}"
        for number, key, value, checksum in database.execute(query).fetchall():
            if key is None or value is None or crc32.iscsi(key + value) != checksum:
                raise Damaged(f"row {number} of table {table} in {self._path} fails its checksum")
            values.append(msgspec.json.decode(value, type=kind))
        return values


def _stored(key: str, value: Identity | ReplicaRow) -> tuple[str, str, int]:
    encoded = msgspec.json.encode(value)
    return key, encoded.decode(), crc32.iscsi(key.encode() + encoded)
