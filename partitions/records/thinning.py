"""Replaces a partition's older snapshots with deltas, if it has so many sources that they would outweigh its log."""

import logging
from functools import partial
from itertools import pairwise

from quorumlog.partitions.replica.replica import Replica
from quorumlog.partitions.storage.disk import Job
from quorumlog.partitions.storage.errors import StorageError
from quorumlog.partitions.storage.journal import Journal
from quorumlog.partitions.storage.snapshot_deltas import SnapshotDelta, delta_of
from quorumlog.protocol.features import Feature

from .machine import RecordMachine

_MIN_SOURCES = 128
_LOG_PER_SNAPSHOT = 16  # one snapshot stays whole for each stretch of the log that is this many times its size

logger = logging.getLogger(__name__)


class Thinner:
    """The newest two snapshots stay whole, so that recovery can make the newest again from the one before.

    Damage to a snapshot also spoils the deltas that lean on it, so long chains of them are broken by a whole one.
    """

    def __init__(self, replica: Replica[RecordMachine]) -> None:
        self._replica = replica
        self._journal = replica.journal
        self._next_index = replica.journal.snapshot_indexes[-2:][0]  # older ones were judged before the restart
        self._whole_index = -1  # of the latest snapshot that was left whole
        self._busy = False
        replica.hooks.changed.append(self._check)

    def _check(self) -> None:
        replica = self._replica
        if len(replica.machine.state.sources) >= _MIN_SOURCES and not self._busy and self._due():
            self._busy = True
            replica.host.maintenance.tasks.start_soon(self._thin_all)

    def _due(self) -> tuple[int, int] | None:
        """The index of the next snapshot to judge, and of the one after it."""
        indexes, replica = self._journal.snapshot_indexes, self._replica
        if len(indexes) < 3 or indexes[-3] < self._next_index or replica.stopped:
            return None
        if Feature.SNAPSHOT_DELTAS not in replica.host.features:
            return None
        return next(pair for pair in pairwise(indexes) if pair[0] >= self._next_index)

    async def _thin_all(self) -> None:
        replica = self._replica
        while due := self._due():
            self._next_index = due[1]
            try:
                await self._thin(*due)
            except (OSError, StorageError) as error:  # it stays whole, and the scrub sees to any damage
                if not replica.stopped:
                    logger.warning("cannot shrink an old snapshot of %s: %s", replica.label, error)
            except Exception as error:
                replica.fail(error)
                return
        self._busy = False

    async def _thin(self, index: int, base_index: int) -> None:
        replica, journal, host = self._replica, self._journal, self._replica.host
        log_bytes = sum(it.size_bytes for it in journal.segments if self._whole_index < it.first_index - 1 <= index)
        # A broker's replicas take turns, since the memory budget does not count this work. One that hangs gives way.
        async with host.cuts:
            job = Job(host.disk, partial(_delta, journal, index, base_index, log_bytes))
            with host.clock.move_on_after(replica.settings.stall_s):
                await job.given.wait()
        if (delta := await job.result()) is None:
            self._whole_index = index
        else:
            await replica.between_writes(partial(_save, journal, delta))


def _delta(journal: Journal, index: int, base_index: int, log_bytes: int) -> SnapshotDelta | None:
    snapshot = journal.read_snapshot(index)
    if snapshot is None or _LOG_PER_SNAPSHOT * len(snapshot.state) <= log_bytes:
        return None
    base = journal.read_snapshot(base_index)
    return delta_of(snapshot, base) if base else None


def _save(journal: Journal, delta: SnapshotDelta) -> None:
    if delta.index in journal.snapshot_indexes:  # unless retention has dropped it meanwhile
        journal.directory.save_snapshot(delta)
