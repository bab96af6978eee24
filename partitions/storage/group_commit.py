"""Decides whether a journal's write gets a disk job and a sync of its own, or shares them with other replicas."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct
from outcome import Error, Outcome, Value

from quorumlog.partitions.raft.writes import LogChange

from .disk import Jobs
from .journal import Journal, StagedAppend
from .wal import WriteAheadLog
from .watermarks import Watermarks

MAX_LONE_WRITES = 4  # while this many are under way, small appends share
PAUSE_WRITES = 256  # that go alone after the write-ahead log has failed

_Done = Callable[[Outcome[None]], None]

logger = logging.getLogger(__name__)


class _Waiting(Struct, frozen=True, gc=False):
    journal: Journal
    staged: StagedAppend
    changes: Sequence[LogChange]
    commit_index: int
    done: _Done


class GroupCommit:
    """Used on the event loop. A shared job touches no replica's files, so one that hangs or fails holds up no other.

    A lone write puts its bytes on the disk once and a shared one twice, so sharing begins only when the disk is busy.
    """

    def __init__(self, disk: Jobs, wal: WriteAheadLog, watermarks: Watermarks, may_share: Callable[[], bool]) -> None:
        self._disk = disk
        self._wal = wal
        self._watermarks = watermarks
        self._may_share = may_share
        self._lone_writes = 0
        self._paused_for = 0
        self._waiting: deque[_Waiting] = deque()  # at most one for each journal
        self._sharing = False  # a shared job is under way

    def write(self, journal: Journal, changes: Sequence[LogChange], commit_index: int, done: _Done) -> None:
        """Call `done` once the changes are durable, as after `Journal.write`. One at a time for each journal."""
        try:
            staged = journal.stage(changes, commit_index) if self._should_share(journal) else None
        except Exception as error:  # the replica waits for `done` before it closes
            done(Error(error))
            return
        if staged:
            self._waiting.append(_Waiting(journal, staged, changes, commit_index, done))
            self._start_shared()
        else:
            self._write_alone(journal, changes, commit_index, done)

    def _should_share(self, journal: Journal) -> bool:
        if self._paused_for:
            self._paused_for -= 1
            return False
        # Alone, a journal that has a tail would need two syncs.
        return (self._sharing or journal.has_tail or self._lone_writes >= MAX_LONE_WRITES) and self._may_share()

    def _write_alone(self, journal: Journal, changes: Sequence[LogChange], commit_index: int, done: _Done) -> None:
        self._lone_writes += 1
        self._disk.submit(partial(journal.write, changes, commit_index), partial(self._lone_finished, done))

    def _lone_finished(self, done: _Done, result: Outcome[None]) -> None:
        self._lone_writes -= 1
        done(result)

    def _start_shared(self) -> None:
        if self._waiting and not self._sharing:
            self._sharing = True
            group: list[_Waiting] = []
            self._disk.submit(partial(self._write_shared, group), partial(self._shared_finished, group))

    def _write_shared(self, group: list[_Waiting]) -> None:
        """The disk job. It takes all that is waiting when it begins, and writes the watermarks last, as journals do."""
        while self._waiting:
            group.append(self._waiting.popleft())
        self._wal.append([it.staged.piece for it in group])
        self._watermarks.write([(it.journal.slot, it.staged.watermark) for it in group])

    def _shared_finished(self, group: list[_Waiting], result: Outcome[None]) -> None:
        if isinstance(result, Error):
            logger.warning("cannot use the write-ahead log (%s), so each replica writes by itself", result.error)
            self._paused_for = PAUSE_WRITES
            for it in group:
                self._write_alone(it.journal, it.changes, it.commit_index, it.done)
        else:
            for it in group:
                it.journal.complete(it.staged)
                it.done(Value(None))
        self._sharing = False
        self._start_shared()
