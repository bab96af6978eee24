"""Keeps a replica's index of keys up to date with its log, and answers queries from it. One disk job runs at a time."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from outcome import Outcome, Value

from quorumlog.partitions.replica.replica import Replica
from quorumlog.partitions.storage.disk import run_job
from quorumlog.partitions.storage.errors import StorageError
from quorumlog.partitions.storage.key_files import IndexDamaged
from quorumlog.partitions.storage.key_index import KeyIndex
from quorumlog.partitions.storage.key_runs import IndexView, rows_of
from quorumlog.protocol.batch import read_keys
from quorumlog.protocol.cluster import Problem
from quorumlog.protocol.limits import KIB, MIB
from quorumlog.runtime.clock import Alarm
from quorumlog.runtime.problems import NOTICE, WARNING
from quorumlog.runtime.wakeup import Wakeup

from .committed import Committed, with_envelopes
from .machine import RecordMachine

T = TypeVar("T")

MAX_LAG_RECORDS = 65_536  # an index that is further behind its log holds back the producers
_STEP_BYTES = 1 * MIB  # of the log, in one job
_SAVE_BYTES = 4 * MIB  # of the log, which a restart may have to index again
_BATCH_COST_BYTES = 1 * KIB  # what each batch adds to those two, since small ones take longer than their size says
_ROW_MEMORY_BYTES = 128

_Query = tuple[Callable[[KeyIndex], Any], Callable[[Any], None]]

logger = logging.getLogger(__name__)


def rows_from(committed: Committed, position: int, end_position: int, max_bytes: int) -> tuple[list[bytes], int, int]:
    """The index's rows for the next records, the position that follows them, and what they have cost in bytes."""
    rows: list[bytes] = []
    cost_bytes = 0
    while position < end_position and cost_bytes < max_bytes:
        # Read less than a step. Batches cost more than they take in the log, so the rest would be read in vain.
        entries = committed.entries(position, max_bytes // 8)
        if not entries:
            raise StorageError(f"the log does not hold position {position}")
        for envelope, batch in with_envelopes(entries, position):
            rows += rows_of(read_keys(envelope, batch), envelope.first_position)
            position = envelope.end_position
            cost_bytes += envelope.uncompressed_bytes + _BATCH_COST_BYTES
            if position >= end_position or cost_bytes >= max_bytes:
                break
    return rows, position, cost_bytes


def try_search(query: Callable[[IndexView], T], view: IndexView) -> T | None:
    """Outside the indexer's own job. None if a file is damaged or has been merged since, which `Indexer.ask` mends."""
    try:
        return query(view)
    except (OSError, IndexDamaged):
        return None


class Indexer:
    """`view` is the index after the latest job. Each of `stepped` then hears how many records that job went through.

    An index that hangs, keeps failing or is slow to rebuild is overdue. Raft watches only the writes to the log, and
    would not notice. So an overdue index fails each query at once, and marks its replica as impaired.
    """

    def __init__(self, replica: Replica[RecordMachine]) -> None:
        self.view = IndexView()
        self.stepped: list[Callable[[int], None]] = []
        self._replica = replica
        self._index = replica.journal.directory.key_index(replica.machine.state.end_position)
        self._unsaved_bytes = 0  # of the log, whose rows are only in memory
        self._queries: list[_Query] = []
        self._asked: list[_Query] = []  # of the job that is under way
        self._busy = False
        self._rebuilding = True  # it has not caught up with the log since it was opened
        self._fell_behind = False  # and has not caught up since
        self._failing = False
        self._overdue = False
        self._deadline: Alarm | None = None
        self._idle = Wakeup()
        self._resume_at_s = -1.0
        replica.host.budget.key_indexes += 1
        replica.hooks.changed.append(self.advance)
        replica.hooks.close.append(self._close)
        replica.post(self.advance)

    @property
    def end_position(self) -> int:
        return self.view.end_position

    @property
    def lagging(self) -> bool:
        """It works, but has fallen behind. One that does not work is no reason to hold back an append."""
        return self._lag > MAX_LAG_RECORDS and not (self._failing or self._overdue)

    def ask(self, query: Callable[[KeyIndex], T], answer: Callable[[T | None], None]) -> None:
        """The index takes a step toward the log's end first. The answer is None if it could not be used."""
        if self._overdue:
            answer(None)
        else:
            self._queries.append((query, answer))
            self.advance()

    def search(self, query: Callable[[IndexView], T], answer: Callable[[T | None], None]) -> None:
        """Like `ask`, for a query that can do with an index that is a little behind. It waits for no save or merge."""

        def finished(result: Outcome[T | None] | None = None) -> None:
            if deadline.callback is None:
                return
            deadline.cancel()
            if isinstance(result, Value) and result.value is not None:
                answer(result.value)
            else:
                ask()

        replica, ask = self._replica, partial(self.ask, lambda index: query(index.view), answer)
        if self._busy and not (self._rebuilding or self._overdue):
            deadline = replica.host.clock.call_at(replica.host.clock.now() + replica.settings.stall_s, finished)
            replica.reader.read(partial(try_search, query, self.view), finished)
        else:
            ask()

    def advance(self) -> None:
        replica = self._replica
        if self._busy or not (self._queries or self._lag > 0 or self._failing or self._overdue or self._index.merging):
            return
        queries, self._queries = self._queries, []
        if replica.stopped or replica.host.clock.now() < self._resume_at_s:
            for _, answer in queries:
                answer(None)
            return
        self._busy, self._asked = True, queries
        if self._deadline is None:
            clock, max_wait_s = replica.host.clock, replica.settings.stall_s
            self._deadline = clock.call_at(clock.now() + max_wait_s, self._give_up)
        end_position = replica.machine.state.end_position
        job = partial(self._work, Committed(replica.journal, replica.log), end_position, queries)
        replica.reader.read(job, partial(self._finished, end_position))

    @property
    def _lag(self) -> int:
        return self._replica.machine.state.end_position - self.view.end_position

    @property
    def _over_share(self) -> bool:
        budget = self._replica.host.budget
        return self._index.unsaved_rows * _ROW_MEMORY_BYTES * budget.key_indexes >= budget.key_index_bytes

    async def _close(self) -> None:
        host = self._replica.host
        while self._busy:
            await self._idle.wait()
        self._cancel_deadline()
        host.budget.key_indexes -= 1
        host.problems.note(self, None)
        await run_job(host.disk, self._index.close)

    def _work(self, committed: Committed, end_position: int, queries: list[_Query]) -> list[Any]:
        index = self._index
        try:
            index.open()
            index.merge(self._add(committed, end_position) if index.view.end_position < end_position else 0)
            if self._over_share:  # no further step may come for a long time
                with suppress(OSError):  # reads go on when a disk is full, and `_add` tries again
                    self._save()
            return [query(index) for query, _ in queries]
        except IndexDamaged as damage:
            index.discard(damage.position)
            raise

    def _add(self, committed: Committed, end_position: int) -> int:
        """Index the next records, and return the number of rows. An index that cannot be saved does not grow."""
        index = self._index
        if self._unsaved_bytes >= _SAVE_BYTES or self._over_share:
            self._save()
        rows, position, cost_bytes = rows_from(committed, index.view.end_position, end_position, _STEP_BYTES)
        index.add(rows, position)
        self._unsaved_bytes += cost_bytes
        return len(rows)

    def _save(self) -> None:
        self._index.save()
        self._unsaved_bytes = 0

    def _finished(self, wanted_position: int, result: Outcome[list[Any]]) -> None:
        queries, self._asked = self._asked, []
        self._fell_behind |= self.lagging
        before, self.view = self.view, self._index.view
        try:
            answers = result.unwrap()
        except (OSError, StorageError) as error:
            answers = [None] * len(queries)
            replica, self._rebuilding, self._failing = self._replica, True, True
            cure = "is made again" if isinstance(error, IndexDamaged) else "is tried again"
            logger.error("the index of keys of %s failed, and %s: %s", replica.label, cure, error)
            clock, pause_s = replica.host.clock, replica.settings.election_timeout_s
            self._resume_at_s = clock.now() + pause_s
            clock.call_at(self._resume_at_s + pause_s / 10, self.advance)
        else:
            self._failing = False
            if self.end_position >= wanted_position:
                self._rebuilding = self._fell_behind = False
        if not self._rebuilding:
            self._cancel_deadline()
            self._set_overdue(False)
        for (_, answer), found in zip(queries, answers, strict=False):  # none are left if they were given up
            answer(found)
        self._report(max(0, self.end_position - before.end_position))
        self._busy = False
        self._idle.notify()
        self.advance()

    def _give_up(self) -> None:
        logger.warning("the index of keys of %s is not ready, so another replica should lead", self._replica.label)
        self._set_overdue(True)
        queries, self._asked, self._queries = self._asked + self._queries, [], []
        for _, answer in queries:
            answer(None)
        self._report(0)
        self.advance()

    def _report(self, indexed_records: int) -> None:
        replica, problem = self._replica, None
        if self._overdue or self._rebuilding or self._fell_behind:
            broker, trouble = replica.me.broker, self._overdue or self._failing
            message = f"broker {broker}'s index of keys of {replica.label} is {self._lag:,} records behind its log"
            cure = "wait for it to catch up; if it does not, read that broker's log and check its disk"
            problem = Problem("key_index_behind", WARNING if trouble else NOTICE, message, cure, broker)
        replica.host.problems.note(self, problem)
        for stepped in self.stepped:
            stepped(indexed_records)

    def _set_overdue(self, overdue: bool) -> None:
        if overdue != self._overdue:
            self._overdue = overdue
            self._replica.set_impaired("keys", overdue)

    def _cancel_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None
