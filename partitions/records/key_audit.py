"""Checks a replica's index of keys against its log, a step at a time, while appends go on."""

from collections.abc import Callable
from functools import partial
from typing import Any

import trio
from outcome import Outcome

from quorumlog.partitions.replica.hooks import Pace
from quorumlog.partitions.replica.replica import Replica
from quorumlog.partitions.storage.errors import StorageError
from quorumlog.partitions.storage.key_files import IndexDamaged
from quorumlog.partitions.storage.key_index import KeyIndex
from quorumlog.partitions.storage.key_runs import ROW, next_rows
from quorumlog.protocol.replies import IndexCheck

from .committed import Committed
from .indexer import Indexer, rows_from

_STEP_BYTES = 1024 * 1024  # of the log
_STEP_ROWS = 16_384  # of the index. Conditional appends wait for such a step.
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
    """It sums a hash of each row that the log should give, and then of the index's. One that differs is made again.

    It goes through the index in the order of its rows, so runs may be added and merged between two steps.
    `cost_bytes` is what the latest step should count as, against the rate of a scrub.
    """

    def __init__(self, replica: Replica[Any], indexer: Indexer) -> None:
        self.state = IndexCheck.UNDER_WAY
        self.cost_bytes = 0
        self._replica = replica
        self._indexer = indexer
        self._end_position = replica.machine.state.end_position
        self._position = 0
        self._next_row = b""
        self._unmatched = 0  # the sum over the log, less that over the index so far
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
            self._indexer.ask(self._scan_index, self._scanned)

    def _sum_log(self, committed: Committed) -> None:
        rows, self._position, read_bytes = rows_from(committed, self._position, self._end_position, _STEP_BYTES)
        self._unmatched += sum(map(hash, rows))
        self.cost_bytes = len(rows) * _RECORD_COST_BYTES + read_bytes

    def _summed(self, result: Outcome[None]) -> None:
        try:
            result.unwrap()
        except (OSError, StorageError):  # the repair of the log reports that
            self.state = IndexCheck.UNAVAILABLE
        self._finish_step()

    def _scan_index(self, index: KeyIndex) -> IndexCheck:
        """Raises IndexDamaged, so that the indexer discards it."""
        if index.view.end_position < self._end_position:
            return IndexCheck.UNAVAILABLE
        try:
            if not self._next_row:
                index.reload()
            runs = index.view.runs
            rows, next_row = next_rows(runs, self._next_row, 1 + _STEP_ROWS // (1 + len(runs)))
            self._unmatched -= sum(hash(row) for row in rows if ROW.unpack(row)[1] < self._end_position)
            self.cost_bytes = len(rows) * _RECORD_COST_BYTES
            if next_row is None and self._unmatched:
                raise IndexDamaged("its records are not those of the log", 0)
        except IndexDamaged:
            self._damaged = True
            raise
        if next_row is None:
            return IndexCheck.INTACT
        self._next_row = next_row
        return IndexCheck.UNDER_WAY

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
