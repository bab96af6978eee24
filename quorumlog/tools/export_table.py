"""The SQLite table that a topic is exported to. Rows and the positions to resume from change in one transaction."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from copy import copy
from itertools import groupby
from operator import attrgetter
from pathlib import Path

import msgspec
from sqlite_utils import Database

from quorumlog.protocol.checkpoint import Checkpoint, checkpoint_of, places_of
from quorumlog.protocol.cluster import PositionRange, Topic
from quorumlog.protocol.errors import QuorumlogError
from quorumlog.protocol.json_records import json_headers
from quorumlog.protocol.records import Record

LOCK_WAIT_S = 5.0

_COLUMNS = {"partition": int, "position": int, "timestamp": int, "key": str, "value": str, "headers": str}
_NAMES = ", ".join(f'"{name}"' for name in _COLUMNS)
_PROGRESS = "quorumlog exports"  # no topic's name has a space
_PROGRESS_COLUMNS = {"name": str, "partition": int, "topic": str, "topic_id": str, "next_position": int}
_ELSEWHERE = "name another table with --table, or use another file"


class ExportTable:
    """`checkpoint` is where to go on from. `lost` counts the rows that have been moved to the table `lost_name`."""

    def __init__(self, database: Database, path: Path, name: str, topic: Topic) -> None:
        self.checkpoint = checkpoint_of(topic.id, {})
        self.lost = 0
        self.lost_name = f"{name} lost"
        self._database = database
        self._path = path
        self._name = name
        self._folded_name = name.lower()  # SQLite's names ignore case
        self._topic = topic

    def __str__(self) -> str:
        return f"table {self._name} of {self._path}"

    def prepare(self, ranges: Sequence[PositionRange]) -> None:
        """Make the table, or check that the one which is there was exported from this very topic."""
        database, topic = self._database, self._topic
        with self._transaction():
            if database.execute("PRAGMA encoding").fetchone()[0] != "UTF-8":
                raise QuorumlogError(f"{self._path} keeps text as UTF-16, which would alter some; use another file")
            progress = database.table(_PROGRESS)
            progress.create(_PROGRESS_COLUMNS, pk=("name", "partition"), if_not_exists=True)
            if "epoch" not in progress.columns_dict:
                database.conn.execute(f'ALTER TABLE "{_PROGRESS}" ADD COLUMN epoch INTEGER NOT NULL DEFAULT 0')
            query = "SELECT type FROM sqlite_master WHERE lower(name) = ? AND type != 'trigger'"
            if found := database.execute(query, [self._folded_name]).fetchone():
                self._check_origin(found[0])
            else:
                progress.delete_where("name = ?", [self._folded_name])  # of a table that was dropped or renamed
                database.table(self._name).create(_COLUMNS, pk=("partition", "position"))
            rows = (
                (self._folded_name, held.partition, topic.name, topic.id, held.start, held.epoch) for held in ranges
            )
            database.conn.executemany(f'INSERT OR IGNORE INTO "{_PROGRESS}" VALUES (?, ?, ?, ?, ?, ?)', rows)
            self.checkpoint = self._saved_checkpoint()

    def add(self, records: Sequence[Record]) -> None:
        if not records:
            return
        connection = self._database.conn
        checkpoint, lost = copy(self.checkpoint), 0
        runs = [list(run) for _, run in groupby(records, attrgetter("partition", "incarnation"))]
        rows = [list(map(_row, run)) for run in runs]
        with self._transaction():
            if self._saved_checkpoint() != self.checkpoint:
                raise QuorumlogError(f"another export is writing to {self}; run one at a time")
            for run, its_rows in zip(runs, rows, strict=True):
                if run[0].position < places_of(checkpoint).get(run[0].partition, (0, 0))[0]:
                    lost += self._move_lost(run[0])
                connection.executemany(f'INSERT INTO "{self._name}" ({_NAMES}) VALUES (?, ?, ?, ?, ?, ?)', its_rows)
                checkpoint.advance(run[-1])
            connection.executemany(
                f'UPDATE "{_PROGRESS}" SET next_position = ?, epoch = ? WHERE name = ? AND "partition" = ?',
                ((*place, self._folded_name, partition) for partition, place in places_of(checkpoint).items()),
            )
        self.checkpoint, self.lost = checkpoint, self.lost + lost

    def _move_lost(self, successor: Record) -> int:
        """A forced recovery has given these rows' positions to new records. The rows may be the only copy left."""
        execute, place = self._database.conn.execute, (successor.partition, successor.position)
        rows = f'FROM "{self._name}" WHERE "partition" = ? AND position >= ?'
        execute(f'CREATE TABLE IF NOT EXISTS "{self.lost_name}" AS SELECT {_NAMES} FROM "{self._name}" LIMIT 0')
        execute(f'INSERT INTO "{self.lost_name}" ({_NAMES}) SELECT {_NAMES} {rows}', place)
        return int(execute(f"DELETE {rows}", place).rowcount)

    def _check_origin(self, kind: str) -> None:
        query = f'SELECT topic, topic_id FROM "{_PROGRESS}" WHERE name = ?'
        origin = self._database.execute(query, [self._folded_name]).fetchone()
        columns = self._database.execute("SELECT name FROM pragma_table_info(?)", [self._name]).fetchall()
        if origin is None or kind != "table" or not _COLUMNS.keys() <= {name for (name,) in columns}:
            problem = f"{self._path} already has its own {kind} {self._name}, which is not an export"
        elif origin[0] != self._topic.name:
            problem = f"{self} holds topic {origin[0]}, not {self._topic.name}"
        elif origin[1] != self._topic.id:
            problem = f"{self} holds an earlier topic {origin[0]}, or that of another cluster"
        else:
            return
        raise QuorumlogError(f"{problem}; {_ELSEWHERE}")

    def _saved_checkpoint(self) -> Checkpoint:
        query = f'SELECT "partition", next_position, epoch FROM "{_PROGRESS}" WHERE name = ? AND topic_id = ?'
        rows = self._database.execute(query, [self._folded_name, self._topic.id]).fetchall()
        return checkpoint_of(self._topic.id, {partition: (position, epoch) for partition, position, epoch in rows})

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        # One that began as a reader would fail at another's lock without waiting.
        with self._database.conn as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield


@contextmanager
def open_table(path: Path, name: str, topic: Topic, ranges: Sequence[PositionRange]) -> Iterator[ExportTable]:
    """`name` must be fit to be a topic's, so that it needs no escaping."""
    if name.lower().startswith("sqlite_"):
        raise QuorumlogError(f"SQLite keeps names such as {name} for itself; name another table with --table")
    # SQLite would take a device, or a file of one byte, for an empty database and write over it.
    if path.exists() and (not path.is_file() or path.stat().st_size == 1):
        raise _not_a_database(path)
    if not path.exists():
        with suppress(OSError):  # SQLite meets the same fault, which is reported below
            path.touch(mode=0o600)  # SQLite would make it readable by all. Its journals take this file's mode.
    try:
        # By its absolute path, since to SQLite `:memory:` is no file.
        with closing(sqlite3.connect(path.absolute(), timeout=LOCK_WAIT_S)) as connection:
            table = ExportTable(Database(connection, execute_plugins=False), path, name, topic)
            table.prepare(ranges)
            yield table
    except sqlite3.Error as error:
        match getattr(error, "sqlite_errorcode", 0) & 0xFF:
            case sqlite3.SQLITE_NOTADB:
                raise _not_a_database(path) from None
            case sqlite3.SQLITE_BUSY:
                problem = f"another program has {path} locked; export again once it has finished"
            case sqlite3.SQLITE_CANTOPEN:
                problem = f"cannot open {path}; check that its directory exists and can be written"
            case _:
                problem = f"cannot write to {path} ({error}); once that is fixed, export again to go on"
        raise QuorumlogError(problem) from None


def _not_a_database(path: Path) -> QuorumlogError:
    return QuorumlogError(f"{path} is not a SQLite database; name one, or a file that does not exist yet")


def _row(record: Record) -> tuple[object, ...]:
    headers = msgspec.json.encode(json_headers(record)).decode() if record.headers else "[]"
    return record.partition, record.position, record.timestamp, _cell(record.key), _cell(record.value), headers


def _cell(data: bytes | None) -> str | bytes | None:
    """Text if SQLite can treat it as such. Its functions would stop at a NUL."""
    if data is None or 0 in data:
        return data
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
