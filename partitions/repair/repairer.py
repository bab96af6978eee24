"""Mends a replica while it runs. It has a task for each damaged place, and none while there is no damage."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from quorumlog.partitions.raft.entries import Snapshot
from quorumlog.partitions.storage import repair_io, sidecars
from quorumlog.partitions.storage.directory import SEGMENT_SUFFIX, StoredSnapshot
from quorumlog.partitions.storage.disk import run_job
from quorumlog.partitions.storage.errors import StorageError, Unreadable
from quorumlog.partitions.storage.frames import Corruption
from quorumlog.partitions.storage.recovery import NeedsCopy
from quorumlog.partitions.storage.repair_io import FrameLocation, RepairCopy, RepairRequest
from quorumlog.partitions.storage.segment import Segment
from quorumlog.protocol.cluster import Problem
from quorumlog.runtime.problems import CRITICAL, WARNING
from quorumlog.runtime.wakeup import Wakeup

from .refetch import Lack, refetch

if TYPE_CHECKING:
    from quorumlog.partitions.replica.replica import Replica

_MAX_CASES = 16  # that are kept open; the scrub comes back for the others
_MAX_PAUSE_TIMEOUTS = 16

Then = Callable[[StorageError | None], None]

logger = logging.getLogger(__name__)


class _Case:
    def __init__(self, rot: Corruption) -> None:
        self.rot = rot
        self.confirmed = False
        self.lack: Lack | None = None
        self.error: StorageError | None = None  # after the latest attempt
        self.waiting: list[Then] = []  # for the first
        self.asked = Wakeup()

    def answer(self) -> None:
        while self.waiting:
            self.waiting.pop(0)(self.error)


class Repairer:
    def __init__(self, partition: "Replica[Any]") -> None:
        self._partition = partition
        self._host = partition.host
        self._journal = partition.journal
        self._cases: dict[tuple[str, int, int], _Case] = {}

    def mend(self, rot: Corruption, then: Then = lambda _: None, *, look_further: bool = True) -> None:
        """`then` gets None if the place is worth reading again, and otherwise why not."""
        if self._partition.stopped:
            then(StorageError("it is being closed"))
        elif (case := self._cases.get(_key(rot))) is None:
            case = self._cases[_key(rot)] = _Case(rot)
            case.waiting.append(then)
            self._host.maintenance.tasks.start_soon(self._work, case, look_further)
        elif case.error is None:
            case.waiting.append(then)
        else:
            case.asked.notify()
            then(case.error)

    def stop(self) -> None:
        for case in self._cases.values():
            case.error = StorageError("it is being closed")
            case.answer()
            case.asked.notify()

    async def examine(self, place: FrameLocation, rest: Callable[[int], Awaitable[None]] | None = None) -> None:
        """Check and mend a segment's committed entries from `place` on. `rest` is told the bytes of each step."""
        mended, last_index = None, self._last_index(place.segment)
        while (place.index <= last_index or not place.offset) and (segment := self._segment(place.segment)):
            found = await run_job(self._host.disk, partial(repair_io.check, self._journal.directory, place, last_index))
            if isinstance(found, Corruption):
                if found.args != mended and await self.try_to_mend(found):
                    mended, place = found.args, FrameLocation.of(found)
                    continue
                gap = await run_job(self._host.disk, partial(self._journal.gap, segment, found.index))
                found = FrameLocation(place.segment, gap.next_index, gap.next_offset)
            if rest:
                await rest(found.offset - place.offset)
            place = found

    async def try_to_mend(self, rot: Corruption) -> bool:
        errors: list[StorageError | None] = []
        answered = Wakeup()

        def then(error: StorageError | None) -> None:
            errors.append(error)
            answered.notify()

        self.mend(rot, then, look_further=False)
        await answered.wait()
        return errors == [None]

    async def _work(self, case: _Case, look_further: bool) -> None:
        try:
            await self._keep_trying(case)
            del self._cases[_key(case.rot)]
            self._report(case, None)
            case.answer()
            if look_further and case.rot.path.suffix == SEGMENT_SUFFIX:
                await self.examine(FrameLocation.of(case.rot))
        except (OSError, StorageError) as error:
            logger.debug("cannot check the rest of %s: %s", case.rot.path, error)
        except Exception as error:
            self._report(case, None)
            self._partition.fail(error)

    async def _keep_trying(self, case: _Case) -> None:
        clock, timeout_s = self._host.clock, self._partition.raft.context.settings.election_timeout_s
        pause_s = timeout_s
        while not self._partition.stopped:
            try:
                lack = await self._attempt(case)
                error = lack and await self._unreadable(case.rot, lack)
            except (OSError, StorageError) as cause:
                lack, error = Lack.UNWRITABLE, Unreadable(f"{case.rot.args[0]}, and mending it failed ({cause})")
            if self._partition.stopped:
                return
            case.error = error
            if lack is None:
                if case.confirmed:
                    self._host.maintenance.counters.damage_repaired += 1
                    logger.warning("repaired %s, where %s", self._partition.label, *case.rot.args)
                return
            self._report(case, lack)
            case.answer()
            if len(self._cases) > _MAX_CASES:
                return
            await clock.sleep(timeout_s / 4)
            with clock.move_on_after(pause_s):
                await case.asked.wait()
            pause_s = min(2 * pause_s, _MAX_PAUSE_TIMEOUTS * timeout_s)

    async def _attempt(self, case: _Case) -> Lack | None:
        """It looks again first: the place may have been mended or dropped since it was read."""
        rot, disk, directory = case.rot, self._host.disk, self._journal.directory
        donors, partition = self._host.maintenance.donors, self._partition
        if repair_io.is_snapshot(rot):
            damaged = await run_job(disk, partial(repair_io.check_snapshot, directory, rot.index))
            if not damaged or rot.index not in self._journal.snapshot_indexes:
                return None
            self._confirm(case)
            return await refetch(
                donors, partition.id, RepairRequest(None, rot.index), partial(self._use_snapshot, rot.index)
            )
        place = FrameLocation.of(rot)
        if (segment := self._segment(place.segment)) is None:
            return None
        if rot.path.suffix == sidecars.SUFFIX:
            self._confirm(case)
            await partition.between_writes(partial(self._journal.rebuild_sidecar, segment))
        elif not place.offset:
            if await self._change(segment, partial(repair_io.repair_header, directory, place.segment)):
                self._confirm(case)
        elif isinstance(await run_job(disk, partial(repair_io.check, directory, place, place.index)), FrameLocation):
            segment.file.reopen()
        elif place.index <= (last_index := self._last_index(place.segment)):
            self._confirm(case)
            return await refetch(
                donors, partition.id, RepairRequest(place, last_index), partial(self._use, segment, rot)
            )
        return None

    async def _use(self, segment: Segment, rot: Corruption, offer: RepairCopy) -> object:
        """An entry with our index and our term is our entry, whether or not its holder knows that it has committed."""
        place = FrameLocation.of(rot)
        if offer.snapshot and self._was_cut_at(segment, offer.snapshot):
            # Without the damaged entry it cannot cut the segment itself, so it starts again from the other's snapshot.
            slot = self._journal.slot
            self._partition.fail(NeedsCopy(rot, self._journal.directory, slot, slot.watermark))
        indexes = range(place.index, place.index + len(offer.frames))
        terms = dict(zip(indexes, map(self._partition.raft.log.term_at, indexes), strict=True))
        job = partial(
            repair_io.write_copy, self._journal.directory, place, offer, lambda it: it.term == terms[it.index]
        )
        return offer.frames and await self._change(segment, job)

    def _was_cut_at(self, segment: Segment, start: Snapshot) -> bool:
        """Whether that log begins inside the segment. The mark must cover all of it, or it could not be had back."""
        return segment.first_index < start.index + 1 < segment.end.index <= self._journal.slot.watermark.commit_index

    async def _use_snapshot(self, index: int, offer: RepairCopy) -> bool:
        def save(stored: StoredSnapshot) -> None:
            if index in self._journal.snapshot_indexes:
                self._journal.directory.save_snapshot(stored)

        if offer.snapshot is None or offer.snapshot.index != index:
            return False
        starts_log = self._journal.snapshot_indexes[:1] == (index,)
        await self._partition.between_writes(partial(save, StoredSnapshot(offer.snapshot, starts_log)))
        return True

    async def _change(self, segment: Segment, change: Callable[[], object]) -> object:
        """A write that ran beside it might delete the file, or be told of no error by its own sync."""

        def job() -> object:
            try:
                return not segment.file.closed and change()
            finally:
                segment.file.reopen()

        return await self._partition.between_writes(job)

    async def _unreadable(self, rot: Corruption, lack: Lack) -> Unreadable:
        what = f"a part of {self._partition.label} that holds no records"
        if not repair_io.is_snapshot(rot) and (segment := self._segment(FrameLocation.of(rot).segment)):
            gap = await run_job(self._host.disk, partial(self._journal.gap, segment, rot.index))
            if (first := max(gap.first_position, self._partition.start_position)) < gap.end_position:
                what = f"positions {first}-{gap.end_position - 1} of {self._partition.label}"
        return Unreadable(f"{what} cannot be read: {rot.args[0]}, and {lack.reason}", final=lack is Lack.NO_COPY)

    def _confirm(self, case: _Case) -> None:
        self._host.maintenance.counters.damage_found += not case.confirmed
        case.confirmed = True

    def _report(self, case: _Case, lack: Lack | None) -> None:
        problem, partition = None, self._partition
        if lack is not None:
            served = lack is Lack.UNWRITABLE or repair_io.is_snapshot(case.rot)
            problem = Problem(
                "damage", WARNING if served else CRITICAL, str(case.error), lack.cure, partition.me.broker
            )
            if lack is not case.lack:
                logger.error("%s: %s", case.error, lack.cure)
        case.lack = lack
        self._host.problems.note(case, problem)
        # Readers then get the good copy from its holder.
        partition.set_impaired("damage", any(it.lack is Lack.UNWRITABLE for it in self._cases.values()))

    def _segment(self, first_index: int) -> Segment | None:
        """None unless it is committed, and still a part of the log."""
        log = self._partition.raft.log
        kept = log.start_index < first_index <= min(log.commit_index, log.durable_index)
        return self._journal.segment(first_index) if kept and not self._partition.stopped else None

    def _last_index(self, first_index: int) -> int:
        log, segment = self._partition.raft.log, self._segment(first_index)
        return min(log.commit_index, log.durable_index, segment.end.index - 1) if segment else 0


def _key(rot: Corruption) -> tuple[str, int, int]:
    return rot.path.name, rot.index, rot.offset
