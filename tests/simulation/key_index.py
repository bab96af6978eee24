"""The real index of keys, on SQLite in memory. It is never synced, so a power cut takes back any of its changes."""

import sqlite3

from quorumlog.partitions.storage.key_index import KeyIndex


class KeyIndexes:
    """Those of one machine. `images` has, by directory, the database as it was after each change."""

    def __init__(self, disk, trace):
        self.disk = disk
        self.images = {}
        self._trace = trace

    def open(self, directory):
        return _SimulatedKeyIndex(directory, self)

    def lose_power(self):
        for images in self.images.values():
            if images and self.disk.random.random() < 0.7:
                del images[self.disk.random.choice([0, self.disk.random.randrange(len(images))]) :]
                self._trace.count("key index set back")


class _Connection(sqlite3.Connection):
    def __del__(self):  # a process that is killed closes nothing
        self.close()


class _SimulatedKeyIndex(KeyIndex):
    """Each change is one of the disk's operations, so it may fail, and the machine may crash at it."""

    def __init__(self, directory, indexes):
        super().__init__(directory)
        self._disk = indexes.disk
        self._images = indexes.images.setdefault(directory, [])

    def add(self, records, end_position):
        try:
            self._disk.begin("write", self._path)
        except OSError as error:
            raise sqlite3.OperationalError("disk I/O error") from error
        super().add(records, end_position)
        self._database.execute("PRAGMA wal_checkpoint").fetchall()  # an image has no write-ahead log
        self._images.append(self._database.conn.serialize())

    def _connect(self):
        connection = sqlite3.connect(":memory:", factory=_Connection, check_same_thread=False)
        if self._images:
            connection.deserialize(self._images[-1])
        return connection

    def _remove(self):
        if not self._disk.crashed:
            self._images.clear()
