"""Scans a sealed segment that has no sidecar, across entries of which no replica has a good copy.

Nothing in such a segment is replayed. The log needs only its terms and positions, and the entries on either side of a
loss show those. The bad bytes stay where they are, so reads of them fail and a good copy can still be written there.
"""

from collections.abc import Callable, Container, Iterator
from contextlib import closing, suppress
from itertools import chain

from quorumlog.partitions.raft.entries import ApplicationEntry, Entry

from .frames import Corruption
from .segment import Segment, records_between


def scan_sealed(segment: Segment, following: Segment, lost: Container[int], term_before: Callable[[], int]) -> None:
    """Like a scan, it stops early or raises if it cannot go on. `term_before` is of the entry before the segment."""
    end_index = following.first_index

    def bridged() -> bool:
        return segment.end.index in lost and _bridge(segment, following, term_before)

    while segment.end.index < end_index:
        try:
            segment.scan_all(end_index)
        except Corruption as rot:
            if not rot.offset or not bridged():
                raise
        else:
            if segment.end.index < end_index and not bridged():
                return


def _bridge(segment: Segment, following: Segment, term_before: Callable[[], int]) -> bool:
    """Move the segment's end on to the next entry that can be read."""
    with closing(segment.readable(following.first_index)) as rest:
        later = chain(rest, _opening(following))
        if (found := next(later, None)) is None:
            return False
        offset, resumed = found
        for index, (_, entry) in enumerate(chain([found], later), resumed.index):
            if isinstance(entry, ApplicationEntry):
                held_records = entry.index == index and records_between(segment.end.position, entry)
                break
        else:
            return False
    before = segment.terms[-1].term if segment.terms else max(term_before(), 1)
    term = _term_of_lost(resumed.index - segment.end.index, before, resumed, held_records)
    if term is not None:
        segment.pass_over(term, resumed.index, offset, entry)
    return term is not None


def _opening(segment: Segment) -> Iterator[tuple[int | None, Entry]]:
    """Its first entry, if that can be read. It has no offset in the segment before."""
    with suppress(Corruption, FileNotFoundError), closing(segment.file):
        for entry in segment.scan(segment.first_index + 1):
            yield None, entry


def _term_of_lost(count: int, before: int, resumed: Entry, held_records: bool) -> int | None:
    """None unless it is certain: with a wrong term, a rival's entry could pass for a copy of ours."""
    if resumed.term == before:
        return before
    if count > 1:
        return None
    if isinstance(resumed, ApplicationEntry):  # any other may begin a term: a seizure does so with a configuration
        return resumed.term  # the lost entry began it
    return before if held_records else None
