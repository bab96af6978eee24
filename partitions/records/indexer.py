"""Keeps a replica's index of keys level with its log, and answers questions from it. One disk job runs at a time."""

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

_Question = tuple[Callable[[KeyIndex], Any], Callable[[Any], None]]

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

    An index that hangs, keeps failing or takes long to make again is overdue. Its log may be writing well, or not at
    all, so nothing else would notice: it keeps no question waiting, and its replica gives way to another.
    """

    def __init__(self, partition: Replica[RecordMachine]) -> None:
        self.end_position = 0
        self._partition = partition
        self._index = partition.host.open_key_index(partition.journal.path)
        self._questions: list[_Question] = []
        self._asked: list[_Question] = []  # of the job that is under way
        self._busy = False
        self._rebuilding = True  # it has not been level with the log since it was opened
        self._overdue = False
        self._deadline: Alarm | None = None
        self._idle = Wakeup()
        self._resume_at_s = -1.0

    def ask(self, question: Callable[[KeyIndex], T], answer: Callable[[T | None], None]) -> None:
        """The index takes a step toward the log's end first. The answer is None if it could not be used."""
        if self._overdue:
            answer(None)
        else:
            self._questions.append((question, answer))
            self.advance()

    def advance(self) -> None:
        partition = self._partition
        end_position = partition.machine.state.end_position
        if self._busy or not (self._questions or self._overdue or self.end_position < end_position):
            return
        questions, self._questions = self._questions, []
        if partition.stopped or partition.host.clock.now() < self._resume_at_s:
            for _, answer in questions:
                answer(None)
            return
        self._busy, self._asked = True, questions
        if self._deadline is None:
            clock, max_wait_s = partition.host.clock, partition.raft.context.settings.stall_s
            self._deadline = clock.call_at(clock.now() + max_wait_s, self._give_up)
        job = partial(self._work, Committed(partition.journal, partition.raft.log), end_position, questions)
        partition.reader.read(job, partial(self._finished, end_position))

    async def close(self) -> None:
        while self._busy:
            await self._idle.wait()
        self._cancel_deadline()
        with suppress(sqlite3.Error):
            await run_job(self._partition.host.disk, self._index.close)

    def _work(self, committed: Committed, end_position: int, questions: list[_Question]) -> list[Any]:
        index = self._index
        try:
            index.open()
            if index.end_position < end_position:
                index.add(*keys_from(committed, index.end_position, end_position, _STEP_BYTES))
            return [question(index) for question, _ in questions]
        except sqlite3.Error:
            index.discard()
            raise
        finally:
            index.release()

    def _finished(self, wanted_position: int, result: Outcome[list[Any]]) -> None:
        questions, self._asked = self._asked, []
        self.end_position = self._index.end_position
        try:
            answers = result.unwrap()
        except (sqlite3.Error, OSError, StorageError) as error:
            answers = [None] * len(questions)
            partition, self._rebuilding = self._partition, True
            logger.error("the index of keys of %s failed, and is made again: %s", partition.label, error)
            clock, pause_s = partition.host.clock, partition.raft.context.settings.election_timeout_s
            self._resume_at_s = clock.now() + pause_s
            clock.call_at(self._resume_at_s + pause_s / 10, self.advance)
        else:
            self._rebuilding &= self.end_position < wanted_position
        if not self._rebuilding:
            self._cancel_deadline()
            self._set_overdue(False)
        for (_, answer), found in zip(questions, answers, strict=False):  # none are left if they were given up
            answer(found)
        self._busy = False
        self._idle.notify()
        self.advance()

    def _give_up(self) -> None:
        logger.warning("the index of keys of %s is not ready, so another replica should lead", self._partition.label)
        self._set_overdue(True)
        questions, self._asked, self._questions = self._asked + self._questions, [], []
        for _, answer in questions:
            answer(None)
        self.advance()

    def _set_overdue(self, overdue: bool) -> None:
        if overdue != self._overdue:
            self._overdue = overdue
            self._partition.set_impaired("keys", overdue)

    def _cancel_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None
