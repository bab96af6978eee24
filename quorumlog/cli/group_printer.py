"""Prints a group's records, and commits each only once whatever reads the output has taken it.

A write to a pipe proves nothing, and nor does an empty pipe: `head -1` reads all that is there, and uses one line. But
a reader that comes back for more has finished with what it had. So a batch's last byte, a line feed, is written only
once the pipe is empty, and the batch counts as taken when that byte has gone too.

A program in the middle, as in `| cat | head -1`, does come back, and ends a moment later. So a batch is committed a
while after it was taken, and only if the reader is still there.
"""

import fcntl
import os
import select
import stat
import sys
import termios
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Self

import typer

from quorumlog.client.consumers import Consumer
from quorumlog.protocol.errors import PartitionLost, QuorumlogError
from quorumlog.protocol.records import Record

from .output import emit

COMMIT_DELAY_S = 1.0
LAST_COMMIT_DELAY_S = 0.2  # shorter, since the command's end waits for it

_TICK_S = 0.1
_FIRST_PAUSE_S = 0.05
_GRACE_S = 3.0  # for the last commit after Ctrl-C
_FIRST_POLL_S, _SLOWEST_POLL_S = 0.0001, 0.02  # no system call waits for a pipe to be empty


class GroupPrinter:
    """A context manager. It commits on a thread of its own, since the caller's may be waiting for records."""

    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._descriptor = sys.stdout.fileno()
        self._mode = os.fstat(self._descriptor).st_mode
        self._piped = stat.S_ISFIFO(self._mode) or stat.S_ISSOCK(self._mode)
        self._taken: deque[tuple[float, dict[int, Record]]] = deque()  # when, and each partition's last record
        self._reader_busy = False  # with the last batch that it took: it has not come back for the next
        self._begun = self._wanted_no_more = False
        self._failure: Exception | None = None
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._ending.set()
        self._thread.join(_GRACE_S if kind is KeyboardInterrupt else None)
        if self._failure and error is None:
            raise self._failure

    def print(self, records: list[Record], lines: bytes, *, last_wanted: bool) -> None:
        """A reader that takes the `last_wanted` batch has all that it asked for, so it may hang up at once."""
        if self._piped:
            self._reader_busy = True
            self._write_and_wait(lines[:-1])
            if not self._begun:  # let a `head` further on end, so that the last byte ends the program in the middle
                self._begun = True
                time.sleep(_FIRST_PAUSE_S)
            self._write_and_wait(lines[-1:])
        else:
            emit(lines)
        self._taken.append((time.monotonic(), {record.partition: record for record in records}))
        self._wanted_no_more = last_wanted

    def _write_and_wait(self, data: bytes) -> None:
        emit(data)
        wait_s = _FIRST_POLL_S
        while self._unread_bytes():
            if self._hung_up() and self._unread_bytes():
                raise typer.Exit
            time.sleep(wait_s)
            wait_s = min(2 * wait_s, _SLOWEST_POLL_S)
        if stat.S_ISSOCK(self._mode) and self._hung_up():  # closing a socket empties it
            raise typer.Exit
        self._reader_busy = False

    def _run(self) -> None:
        try:
            while not self._ending.wait(_TICK_S) and not self._hung_up():
                self._commit(time.monotonic() - (COMMIT_DELAY_S if self._piped else 0))
            if self._piped and not self._wanted_no_more:
                if self._taken:
                    time.sleep(max(0, self._taken[-1][0] + LAST_COMMIT_DELAY_S - time.monotonic()))
                if self._hung_up():
                    self._consumer.stop()  # or it would keep its partitions until the next record came
                    self._ending.wait()
                    if not self._wanted_no_more:
                        return
            self._commit(time.monotonic())
        except Exception as error:
            self._failure = error
            self._consumer.stop()

    def _commit(self, taken_by_s: float) -> None:
        due: dict[int, Record] = {}
        while len(self._taken) > self._reader_busy and self._taken[0][0] <= taken_by_s:
            due |= self._taken.popleft()[1]
        if due and stat.S_ISREG(self._mode):
            try:
                os.fsync(self._descriptor)  # or a power cut would lose records that the group has passed
            except OSError as error:
                raise QuorumlogError(f"cannot write the output: {error.strerror}") from None
        for record in due.values():
            with suppress(PartitionLost):  # its new holder prints these again
                self._consumer.commit(record)

    def _unread_bytes(self) -> int:
        request = termios.FIONREAD if stat.S_ISFIFO(self._mode) else termios.TIOCOUTQ
        try:
            return int.from_bytes(fcntl.ioctl(self._descriptor, request, bytes(4)), sys.byteorder)
        except OSError:  # this system does not tell, which leaves the delay
            return 0

    def _hung_up(self) -> bool:
        poll = select.poll()
        poll.register(self._descriptor, select.POLLERR | select.POLLHUP)
        return self._piped and bool(poll.poll(0))
