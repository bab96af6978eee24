"""Lets retention free the front of a segment that is far larger than it now asks for.

The leader picks an entry, and logs a trim to it like any other. Each replica then replays the segment up to that entry
for a snapshot, and its journal copies the rest into a segment of its own. All arrive at the same files.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

from msgspec.structs import replace
from outcome import Outcome

from ..applier import Applier
from ..disk import Disk
from ..journal.errors import StorageError
from ..journal.journal import Journal, SegmentSummary
from ..partition import Partition
from ..raft.entries import ApplicationEntry, Entry, Snapshot, entry_bytes
from .machine import RecordMachine
from .retention import Surplus
from .state import Trim

_PAUSE_TIMEOUTS = 10  # after a failure

logger = logging.getLogger(__name__)


def find_cut(journal: Journal, segment: SegmentSummary, end_index: int, surplus: Surplus) -> Trim | None:
    """The last entry before which all is surplus, if records lie before it. It blocks."""
    cut, size_bytes, all_expired, has_records = None, 0, True, False
    for entry in _entries(journal, segment.first_index, end_index):
        if size_bytes > surplus.size_bytes and not all_expired:
            break
        if isinstance(entry, ApplicationEntry):
            cut = Trim(entry.index, entry.lowest_position) if has_records else None
            all_expired &= entry.append_ms <= surplus.until_ms
            has_records |= entry.highest_position >= entry.lowest_position
        size_bytes += entry_bytes(entry)
    return cut


class Cutter:
    """One replica's part."""

    def __init__(self, partition: Partition[RecordMachine]) -> None:
        self._partition = partition
        self._busy = False

    def ready(self, first_index: int) -> bool:
        """Whether the journal can be told to start at this committed entry. If not, the partition is woken for it."""
        journal, log = self._partition.journal, self._partition.raft.log
        stored_index = min(log.commit_index, log.durable_index)
        if first_index <= stored_index and journal.can_start_at(first_index):
            return True
        firsts = [it.first_index for it in journal.segments if it.first_index <= stored_index]
        # An earlier compaction must have reached the disk first, since it may be a cut of the same segment.
        if not self._busy and firsts and log.start_index < firsts[0] < first_index < firsts[-1]:
            self._busy = True
            around = max(it for it in firsts if it < first_index), min(it for it in firsts if it > first_index)
            job = partial(_snapshot_before, first_index, *around, journal, self._partition.host.disk, self._new_machine)
            self._partition.reader.read(job, self._prepared)
        return False

    def _new_machine(self) -> RecordMachine:
        return RecordMachine(self._partition.machine.topic, self._partition.id.number, None)

    def _prepared(self, result: Outcome[Snapshot]) -> None:
        partition, clock = self._partition, self._partition.host.clock
        try:
            partition.journal.plan_cut(result.unwrap())
        except (OSError, StorageError) as error:
            if not partition.stopped:
                logger.warning("cannot yet free what retention has dropped of %s: %s", partition.label, error)
                pause_s = _PAUSE_TIMEOUTS * partition.raft.state.settings.election_timeout_s
                clock.call_at(clock.now() + pause_s, partial(partition.post, self._finish))
        else:
            partition.post(self._finish)

    def _finish(self) -> None:
        self._busy = False


def _snapshot_before(
    index: int, first_index: int, end_index: int, journal: Journal, disk: Disk, new_machine: Callable[[], RecordMachine]
) -> Snapshot:
    """It reads the whole segment, so that any damage is mended now, and not met by the write that copies it."""
    if (start := journal.read_snapshot(first_index - 1)) is None:
        raise StorageError("the snapshot before its segment is not there")
    applier, kept_bytes = Applier(new_machine()), 0
    applier.restore(start)
    for entry in _entries(journal, first_index, end_index):
        if entry.index < index:
            applier.apply(entry)
        else:
            kept_bytes += entry_bytes(entry)
            if entry.index == index and isinstance(entry, ApplicationEntry):
                applier.apply(replace(entry, opens_segment=True))  # which takes the snapshot
    if disk.space(journal.path)[0] < 2 * kept_bytes:
        raise StorageError(f"there is no room for a copy of the {kept_bytes:,} bytes that stay")
    return applier.unsaved[-1]


def _entries(journal: Journal, index: int, end_index: int) -> Iterator[Entry]:
    return chain.from_iterable(journal.runs(index, end_index))
