"""Reads all of a broker's replicas slowly, so that damage is found while other replicas still have good copies."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import trio

from quorumlog.partitions.records.keyed_replica import KeyedReplica
from quorumlog.partitions.replica.host import Host
from quorumlog.partitions.replica.replica import Replica
from quorumlog.partitions.storage import repair_io, sidecars
from quorumlog.partitions.storage.disk import run_job
from quorumlog.partitions.storage.errors import StorageError
from quorumlog.partitions.storage.frames import Corruption
from quorumlog.partitions.storage.repair_io import FrameLocation
from quorumlog.protocol.replies import IndexCheck

FIRST_PAUSE_TIMEOUTS = 5  # a broker that has just started has enough to do
PAUSE_TIMEOUTS = 60  # between passes
_MIN_STEP_BYTES = 64 * 1024  # what a step counts as, so that the rate bounds the work however small the files are

logger = logging.getLogger(__name__)


class Scrubber:
    """One task and one disk job at a time, for any number of replicas."""

    def __init__(self, host: Host, running: Callable[[], list[Replica[Any]]], bytes_per_s: float) -> None:
        self._host = host
        self._running = running
        self._bytes_per_s = bytes_per_s

    async def run(self, timeout_s: float) -> None:
        await self._host.clock.sleep(FIRST_PAUSE_TIMEOUTS * timeout_s)
        while self._bytes_per_s:
            partitions = self._running()
            self._host.random.shuffle(partitions)  # or a broker that restarts often would never reach the last
            while partitions:
                await self._scrub_safely(partitions.pop())
            self._host.maintenance.counters.scrub_passes += 1
            await self._host.clock.sleep(PAUSE_TIMEOUTS * timeout_s)

    async def _scrub_safely(self, partition: Replica[Any]) -> None:
        try:
            await self._scrub(partition)
        except (OSError, StorageError) as error:
            if not partition.stopped:
                logger.error("cannot scrub %s: %s", partition.label, error)
        except Exception as error:
            partition.fail(error)

    async def _scrub(self, partition: Replica[Any]) -> None:
        for first_index in [summary.first_index for summary in partition.journal.segments]:
            await run_job(self._host.disk, partial(partition.journal.directory.evict, first_index))
            await partition.repairer.examine(FrameLocation(first_index, first_index, 0), self._rest)
            if partition.stopped:
                return
            for rot in await run_job(self._host.disk, partial(_check_beside, partition, first_index)):
                await partition.repairer.try_to_mend(rot)
            await self._rest(0)
        if isinstance(partition, KeyedReplica):
            await self._scrub_keys(partition)

    async def _scrub_keys(self, partition: KeyedReplica) -> None:
        audit = partition.new_audit()
        while audit.state is IndexCheck.UNDER_WAY and not partition.stopped:
            stepped = trio.Event()
            audit.step(stepped.set)
            await stepped.wait()
            await self._rest(audit.cost_bytes)

    async def _rest(self, size_bytes: int) -> None:
        self._host.maintenance.counters.scrubbed_bytes += size_bytes
        await self._host.clock.sleep(max(size_bytes, _MIN_STEP_BYTES) / self._bytes_per_s)


def _check_beside(partition: Replica[Any], first_index: int) -> list[Corruption]:
    """The snapshot before a segment, and its sidecar."""
    journal, found = partition.journal, []
    if first_index - 1 in journal.snapshot_indexes:
        found.append(repair_io.check_snapshot(journal.directory, first_index - 1))
    if (segment := journal.segment(first_index)) and not journal.sidecar_is_intact(segment):
        found.append(Corruption.of_file(segment.file.path.with_suffix(sidecars.SUFFIX), "is damaged or missing"))
    return [rot for rot in found if rot]
