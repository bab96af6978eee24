"""Keeps one replica running. After a failed write nobody knows what is on the disk, so it is recovered afresh."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import trio

from ..protocol.ids import PartitionId
from .applier import Applier, M
from .disk import run_job
from .host import Host
from .journal.errors import Forgotten, StorageError
from .journal.metastore import ReplicaRow
from .partition import Opened, Partition
from .raft.entries import TermStart
from .raft.log import RaftLog

P = TypeVar("P", bound=Partition[Any])

_MAX_PAUSES = 16  # the longest wait between recoveries, in multiples of the first

logger = logging.getLogger(__name__)


class Supervisor(Generic[M, P]):
    """Keep `run` going in a task. While `running` is None, `problem` says why.

    A replica that has lost what it promised is never opened again: `forgotten` is set, `on_forgotten` is called once,
    with its journal closed, and `run` then only waits for `stop`. Its owner must replace it with a new incarnation.
    """

    def __init__(
        self,
        host: Host,
        partition: PartitionId,
        label: str,
        new_machine: Callable[[], M],
        build: Callable[[Opened[M]], P],
        pause_s: float,
        on_forgotten: Callable[[], None] = lambda: None,
    ) -> None:
        self.id = partition
        self.running: P | None = None
        self.problem = f"{label} is being opened"
        self.forgotten: Forgotten | None = None
        self._on_forgotten = on_forgotten
        self._host = host
        self._label = label
        self._new_machine = new_machine
        self._build = build
        self._first_pause_s = pause_s
        self._stopping = trio.Event()
        self._stopped = trio.Event()

    async def run(self) -> None:
        clock, pauses = self._host.clock, 1
        while not self._stopping.is_set():
            began_s = clock.now()
            try:
                await self._live()
            except (OSError, StorageError) as error:
                self.problem = f"{self._label} has stopped on broker {self._host.storage.identity.broker}: {error}"
                logger.error("%s", self.problem)
                if isinstance(error, Forgotten):
                    self.forgotten = error
                    self._on_forgotten()
                    await self._stopping.wait()
                if clock.now() - began_s > pauses * self._first_pause_s:
                    pauses = 1
                with clock.move_on_after(pauses * self._first_pause_s):
                    await self._stopping.wait()
                pauses = min(2 * pauses, _MAX_PAUSES)
        self._stopped.set()

    def stop(self) -> None:
        self.problem = f"{self._label} is being closed"
        self._stopping.set()
        if self.running is not None:
            self.running.stop()

    async def wait_stopped(self) -> None:
        """Returns once the journal is closed."""
        await self._stopped.wait()

    async def _live(self) -> None:
        host = self._host
        async with host.recoveries:
            if self._stopping.is_set():
                return
            opened = await run_job(host.disk, partial(self._recover, host.storage.replicas[self.id]))
        failure = None
        if not self._stopping.is_set():
            self.running = partition = self._build(opened)
            try:
                await partition.run()
            except (OSError, StorageError) as error:
                failure = error
                self.problem = f"{self._label} has had a disk error"
            self.running = None
            await partition.wind_down()
        await run_job(host.disk, opened.journal.close)
        if failure is not None:
            raise failure

    def _recover(self, row: ReplicaRow) -> Opened[M]:
        applier = Applier(self._new_machine())
        journal, found = self._host.storage.open_journal(row, applier.restore, applier.apply)
        terms = [TermStart(found.start_index, found.start_term), *found.terms]
        log = RaftLog(terms, found.commit_index, applier.configuration, found.tail)
        return Opened(self._label, row, journal, log, applier)
