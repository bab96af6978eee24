"""Checks a replica's index of keys against its log, a step at a time, while appends go on."""

import sqlite3
from collections.abc import Callable
from functools import partial
from typing import Any

import trio
from outcome import Outcome

from quorumlog.partitions.replica.hooks import Pace
from quorumlog.partitions.replica.replica import Replica
from quorumlog.partitions.storage.errors import StorageError
from quorumlog.partitions.storage.key_index import FILE_NAME, KeyIndex
from quorumlog.partitions.storage.key_scan import KeyScan, digest_of
from quorumlog.protocol.replies import IndexCheck

from .committed import Committed
from .indexer import Indexer, keys_from

_STEP_BYTES = 1024 * 1024  # of the log
_STEP_ROWS = 2048  # of the index. Conditional appends wait for such a step.
_RECORD_COST_BYTES = 256  # going through one record or row takes about as long as checking this much of a segment


class KeyAuditor:
    """Runs audits of one replica's index, for the scrubber and for `cluster verify`."""

    def __init__(self, replica: Replica[Any], indexer: Indexer) -> None:
        self._replica = replica
        self._new_audit = partial(KeyAudit, replica, indexer)
        self._verification: KeyAudit | None = None
        replica.hooks.scrub.append(self._scrub)

    def verify(self, done: Callable[[IndexCheck], None], *, restart: bool) -> None:
        """Take the audit for `cluster verify` one step further."""
        if restart or self._verification is None:
            self._verification = self._new_audit()
        audit = self._verification
        if audit.state is IndexCheck.UNDER_WAY:
            audit.step(lambda: done(audit.state))
        else:  # the answer was lost, or two commands are running
            done(audit.state)

    async def _scrub(self, pace: Pace) -> None:
        audit = self._new_audit()
        while audit.state is IndexCheck.UNDER_WAY and not self._replica.stopped:
            stepped = trio.Event()
            audit.step(stepped.set)
            await stepped.wait()
            await pace(audit.cost_bytes)


class KeyAudit:
    """It sums a hash of each key and position in the log, and then in the index. An index that differs is made again.

    `cost_bytes` is what the latest step should count as, against the rate of a scrub.
    """

    def __init__(self, replica: Replica[Any], indexer: Indexer) -> None:
        self.state = IndexCheck.UNDER_WAY
        self.cost_bytes = 0
        self._replica = replica
        self._indexer = indexer
        self._end_position = replica.machine.state.end_position
        self._position = 0
        self._log_digest = 0
        self._scan: KeyScan | None = None
        self._damaged = False
        self._waiting: list[Callable[[], None]] = []

    def step(self, done: Callable[[], None]) -> None:
        self._waiting.append(done)
        if len(self._waiting) > 1:
            return
        replica = self._replica
        if self._position < self._end_position:
            replica.reader.read(partial(self._sum_log, Committed(replica.journal, replica.log)), self._summed)
        else:
            self.cost_bytes = _STEP_ROWS * _RECORD_COST_BYTES
            self._indexer.ask(self._scan_index, self._scanned)

    def _sum_log(self, committed: Committed) -> None:
        records, position = keys_from(committed, self._position, self._end_position, _STEP_BYTES)
        self._log_digest += sum(digest_of(key, at) for key, at in records if at < self._end_position)
        self.cost_bytes = len(records) * _RECORD_COST_BYTES + _STEP_BYTES * (position < self._end_position)
        self._position = position

    def _summed(self, result: Outcome[None]) -> None:
        try:
            result.unwrap()
        except (OSError, StorageError):  # the repair of the log reports that
            self.state = IndexCheck.UNAVAILABLE
        self._finish_step()

    def _scan_index(self, index: KeyIndex) -> IndexCheck:
        """Raises sqlite3.Error if it is damaged, so that the indexer discards it."""
        try:
            if self._scan is None:
                index.close()  # SQLite's cache would hide what has happened to the file
                self._replica.host.disk.evict(self._replica.journal.path / FILE_NAME)
                index.open()
                self._scan = KeyScan(self._end_position, self._log_digest)
            if index.end_position < self._end_position:
                return IndexCheck.UNAVAILABLE
            return IndexCheck.INTACT if self._scan.advance(index, _STEP_ROWS) else IndexCheck.UNDER_WAY
        except sqlite3.Error:
            self._damaged = True
            raise

    def _scanned(self, state: IndexCheck | None) -> None:
        if state is None and self._damaged:
            self._replica.host.maintenance.counters.damage_found += 1
            self._replica.host.maintenance.counters.damage_repaired += 1
            state = IndexCheck.MADE_AGAIN
        self.state = state or IndexCheck.UNAVAILABLE
        self._finish_step()

    def _finish_step(self) -> None:
        waiting, self._waiting = self._waiting, []
        for done in waiting:
            done()
