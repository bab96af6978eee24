"""Keeps a replica's index of keys up to date with its log, and answers queries from it. One disk job runs at a time."""

import logging
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from outcome import Outcome

from quorumlog.partitions.replica.replica import Replica
from quorumlog.partitions.storage.disk import run_job
from quorumlog.partitions.storage.errors import StorageError
from quorumlog.partitions.storage.key_index import KeyIndex, short_key
from quorumlog.protocol.batch import read_keys
from quorumlog.protocol.limits import MIB
from quorumlog.runtime.clock import Alarm
from quorumlog.runtime.wakeup import Wakeup

from .committed import Committed, with_envelopes
from .machine import RecordMachine

T = TypeVar("T")

_STEP_BYTES = 4 * MIB  # of the log, in one job

_Query = tuple[Callable[[KeyIndex], Any], Callable[[Any], None]]

logger = logging.getLogger(__name__)


def keys_from(
    committed: Committed, position: int, end_position: int, room_bytes: int
) -> tuple[list[tuple[bytes, int]], int]:
    """The short key and position of each of the next records that has a key, and the position that follows."""
    records: list[tuple[bytes, int]] = []
    while position < end_position and room_bytes > 0:
        entries = committed.entries(position, room_bytes)
        if not entries:
            raise StorageError(f"the log does not hold position {position}")
        for envelope, batch in with_envelopes(entries, position):
            numbered = enumerate(read_keys(envelope, batch), envelope.first_position)
            records += [(short_key(key), number) for number, key in numbered if key is not None]
            position, room_bytes = envelope.end_position, room_bytes - envelope.uncompressed_bytes
            if room_bytes <= 0:  # the entries were measured while compressed
                break
    return records, position


class Indexer:
    """`end_position` is how far the index reached after the latest job.

    An index that hangs, keeps failing or is slow to rebuild is overdue. Raft watches only the writes to the log, and
    would not notice. So an overdue index fails each query at once, and marks its replica as impaired.
    """

    def __init__(self, replica: Replica[RecordMachine]) -> None:
        self.end_position = 0
        self._replica = replica
        self._index = replica.host.open_key_index(replica.journal.path)
        self._queries: list[_Query] = []
        self._asked: list[_Query] = []  # of the job that is under way
        self._busy = False
        self._rebuilding = True  # it has not caught up with the log since it was opened
        self._overdue = False
        self._deadline: Alarm | None = None
        self._idle = Wakeup()
        self._resume_at_s = -1.0
        replica.hooks.changed.append(self.advance)
        replica.hooks.close.append(self._close)
        replica.post(self.advance)

    def ask(self, query: Callable[[KeyIndex], T], answer: Callable[[T | None], None]) -> None:
        """The index takes a step toward the log's end first. The answer is None if it could not be used."""
        if self._overdue:
            answer(None)
        else:
            self._queries.append((query, answer))
            self.advance()

    def advance(self) -> None:
        replica = self._replica
        end_position = replica.machine.state.end_position
        if self._busy or not (self._queries or self._overdue or self.end_position < end_position):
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
        job = partial(self._work, Committed(replica.journal, replica.log), end_position, queries)
        replica.reader.read(job, partial(self._finished, end_position))

    async def _close(self) -> None:
        while self._busy:
            await self._idle.wait()
        self._cancel_deadline()
        with suppress(sqlite3.Error):
            await run_job(self._replica.host.disk, self._index.close)

    def _work(self, committed: Committed, end_position: int, queries: list[_Query]) -> list[Any]:
        index = self._index
        try:
            index.open()
            if index.end_position < end_position:
                index.add(*keys_from(committed, index.end_position, end_position, _STEP_BYTES))
            return [query(index) for query, _ in queries]
        except sqlite3.Error:
            index.discard()
            raise
        finally:
            index.release()

    def _finished(self, wanted_position: int, result: Outcome[list[Any]]) -> None:
        queries, self._asked = self._asked, []
        self.end_position = self._index.end_position
        try:
            answers = result.unwrap()
        except (sqlite3.Error, OSError, StorageError) as error:
            answers = [None] * len(queries)
            replica, self._rebuilding = self._replica, True
            logger.error("the index of keys of %s failed, and is made again: %s", replica.label, error)
            clock, pause_s = replica.host.clock, replica.settings.election_timeout_s
            self._resume_at_s = clock.now() + pause_s
            clock.call_at(self._resume_at_s + pause_s / 10, self.advance)
        else:
            self._rebuilding &= self.end_position < wanted_position
        if not self._rebuilding:
            self._cancel_deadline()
            self._set_overdue(False)
        for (_, answer), found in zip(queries, answers, strict=False):  # none are left if they were given up
            answer(found)
        self._busy = False
        self._idle.notify()
        self.advance()

    def _give_up(self) -> None:
        logger.warning("the index of keys of %s is not ready, so another replica should lead", self._replica.label)
        self._set_overdue(True)
        queries, self._asked, self._queries = self._asked + self._queries, [], []
        for _, answer in queries:
            answer(None)
        self.advance()

    def _set_overdue(self, overdue: bool) -> None:
        if overdue != self._overdue:
            self._overdue = overdue
            self._replica.set_impaired("keys", overdue)

    def _cancel_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None
