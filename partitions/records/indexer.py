"""Keeps a replica's index of keys level with its log, and answers questions from it. One disk job runs at a time."""

import logging
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from outcome import Outcome

from ...protocol.batch import read_keys
from ...protocol.limits import MIB
from ..disk import run_job
from ..doorbell import Doorbell
from ..journal.errors import StorageError
from ..journal.key_index import KeyIndex, short_key
from ..partition import Partition
from .committed import Committed, with_envelopes
from .machine import RecordMachine

T = TypeVar("T")

_STEP_BYTES = 4 * MIB  # of the log, in one job

_Question = tuple[Callable[[KeyIndex], Any], Callable[[Any], None]]

logger = logging.getLogger(__name__)


class Indexer:
    """`end_position` is how far the index reached after the latest job."""

    def __init__(self, partition: Partition[RecordMachine]) -> None:
        self.end_position = 0
        self._partition = partition
        self._index = partition.host.open_key_index(partition.journal.path)
        self._questions: list[_Question] = []
        self._busy = False
        self._idle = Doorbell()
        self._resume_at_s = -1.0

    def ask(self, question: Callable[[KeyIndex], T], answer: Callable[[T | None], None]) -> None:
        """The index takes a step toward the log's end first. The answer is None if it could not be used."""
        self._questions.append((question, answer))
        self.advance()

    def advance(self) -> None:
        partition = self._partition
        end_position = partition.machine.state.end_position
        if self._busy or not (self._questions or self.end_position < end_position):
            return
        questions, self._questions = self._questions, []
        if partition.stopped or partition.host.clock.now() < self._resume_at_s:
            for _, answer in questions:
                answer(None)
            return
        self._busy = True
        job = partial(self._work, Committed(partition.journal, partition.raft.log), end_position, questions)
        partition.host.disk.submit(job, partial(self._finished, questions))

    async def close(self) -> None:
        while self._busy:
            await self._idle.wait()
        with suppress(sqlite3.Error):
            await run_job(self._partition.host.disk, self._index.close)

    def _work(self, committed: Committed, end_position: int, questions: list[_Question]) -> list[Any]:
        index = self._index
        try:
            index.open()
            if index.end_position < end_position:
                self._step(committed, end_position)
            return [question(index) for question, _ in questions]
        except sqlite3.Error:
            index.discard()
            raise

    def _step(self, committed: Committed, end_position: int) -> None:
        position, room_bytes = self._index.end_position, _STEP_BYTES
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
        self._index.add(records, position)

    def _finished(self, questions: list[_Question], result: Outcome[list[Any]]) -> None:
        self.end_position = self._index.end_position
        try:
            answers = result.unwrap()
        except (sqlite3.Error, OSError, StorageError) as error:
            answers = [None] * len(questions)
            partition = self._partition
            logger.error("the index of keys of %s failed, and is made again: %s", partition.label, error)
            clock, pause_s = partition.host.clock, partition.raft.state.settings.election_timeout_s
            self._resume_at_s = clock.now() + pause_s
            clock.call_at(self._resume_at_s + pause_s / 10, self.advance)
        for (_, answer), found in zip(questions, answers, strict=True):
            answer(found)
        self._busy = False
        self._idle.ring()
        self.advance()
