"""Mends a replica that cannot start. It takes no part in its group meanwhile, and needs no leader."""

import logging
from collections.abc import Callable
from functools import partial

import trio

from quorumlog.partitions.replica.host import Host
from quorumlog.partitions.storage import repair_io
from quorumlog.partitions.storage.directory import SEGMENT_SUFFIX, StoredSnapshot
from quorumlog.partitions.storage.disk import run_job
from quorumlog.partitions.storage.errors import LostState
from quorumlog.partitions.storage.frames import BadSector, Corruption
from quorumlog.partitions.storage.recovery import NeedsCopy
from quorumlog.partitions.storage.repair_io import FrameLocation, RepairCopy, RepairRequest
from quorumlog.protocol.ids import PartitionId

from .refetch import Lack, refetch

_MAX_WAIT_TIMEOUTS = 10  # before the files are looked at again, or an acknowledged tail is given up
_ROUNDS_PER_TIMEOUT = 4

logger = logging.getLogger(__name__)


class ClosedRepair:
    def __init__(self, host: Host, partition: PartitionId, label: str, need: NeedsCopy) -> None:
        self._host = host
        self._partition = partition
        self._label = label
        self._need = need
        self._directory = need.directory
        self._next: FrameLocation | None = None  # just after the latest patch

    async def run(self, timeout_s: float, stopping: trio.Event, report: Callable[[Lack], None]) -> Lack | None:
        """None if something was mended. Raises Forgotten if acknowledged entries cannot be had back."""
        clock, rot = self._host.clock, self._need.corruption
        give_up_at_s = clock.now() + _MAX_WAIT_TIMEOUTS * timeout_s
        while (lack := await self._mend(rot)) is Lack.UNANSWERED and clock.now() < give_up_at_s:
            report(lack)
            with clock.move_on_after(timeout_s / _ROUNDS_PER_TIMEOUT):
                await stopping.wait()
                return lack
        if lack is None:
            self._host.maintenance.counters.damage_repaired += 1
            logger.warning("repaired %s, where %s", self._label, *rot.args)
            await self._mend_what_follows(stopping)
        elif (
            not repair_io.is_snapshot(rot)
            and rot.index > self._need.watermark.commit_index
            and not isinstance(rot, BadSector)
        ):
            raise LostState(*rot.args)
        return lack

    async def _mend_what_follows(self, stopping: trio.Event) -> None:
        """Recovery would find it too, but would scan the segment from its start for each piece."""
        disk, directory = self._host.disk, self._directory
        while (place := self._next) and not stopping.is_set():
            firsts = await run_job(disk, partial(directory.indexes, SEGMENT_SUFFIX))
            last_index = min(
                [self._need.watermark.commit_index, *(first - 1 for first in firsts if first > place.segment)]
            )
            if place.index > last_index:
                return
            found = await run_job(disk, partial(repair_io.check, directory, place, last_index))
            self._next = found if isinstance(found, FrameLocation) else None
            if isinstance(found, Corruption):
                await self._mend(found)

    async def _mend(self, rot: Corruption) -> Lack | None:
        if repair_io.is_snapshot(rot):
            wanted = RepairRequest(None, rot.index)
        elif rot.offset:
            wanted = RepairRequest(FrameLocation.of(rot), max(rot.index, self._need.watermark.last_index))
        else:
            await run_job(self._host.disk, partial(repair_io.repair_header, self._directory, rot.index))
            return None
        return await refetch(self._host.maintenance.donors, self._partition, wanted, partial(self._use, rot))

    async def _use(self, rot: Corruption, offer: RepairCopy) -> bool:
        disk, directory = self._host.disk, self._directory
        if offer.snapshot and repair_io.is_snapshot(rot) and offer.snapshot.index == rot.index:
            # Only the snapshot at the log's start is ever asked for.
            await run_job(disk, partial(directory.save_snapshot, StoredSnapshot(offer.snapshot, replaces_log=True)))
        elif offer.snapshot:
            await run_job(disk, partial(repair_io.reset_to_snapshot, directory, self._need.slot, offer.snapshot))
        elif offer.frames:
            # Terms are unknown from the damage on, but two entries that have committed at one index are the same.
            commit_index = min(offer.commit_index, self._need.watermark.commit_index)
            job = partial(
                repair_io.write_copy, directory, FrameLocation.of(rot), offer, lambda entry: entry.index <= commit_index
            )
            self._next = await run_job(disk, job)
        return bool(offer.snapshot or self._next)
