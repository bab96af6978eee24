"""Scans a sealed segment that has no sidecar, skipping entries of which no replica has a good copy.

A snapshot covers such a segment, so recovery replays nothing from it. It needs only the terms and positions, which it
infers from the entries on either side of a loss. The bad bytes stay in place: reads of them fail, and a good copy can
still be written over them.
"""

from collections.abc import Callable, Container, Iterator
from contextlib import closing, suppress
from itertools import chain

from quorumlog.partitions.raft.entries import ApplicationEntry, Entry

from .frames import Corruption
from .segment import Segment, records_between


def scan_sealed(segment: Segment, following: Segment, lost: Container[int], term_before: Callable[[], int]) -> None:
    """Stops early, or raises, at a loss that it cannot skip. `term_before` gives the term just before the segment."""
    end_index = following.first_index

    def skipped_loss() -> bool:
        return segment.end.index in lost and _skip_loss(segment, following, term_before)

    while segment.end.index < end_index:
        try:
            segment.scan_all(end_index)
        except Corruption as corruption:
            if not corruption.offset or not skipped_loss():
                raise
        else:
            if segment.end.index < end_index and not skipped_loss():
                return


def _skip_loss(segment: Segment, following: Segment, term_before: Callable[[], int]) -> bool:
    """Move the segment's end on to the next entry that can be read."""
    with closing(segment.readable(following.first_index)) as rest:
        later = chain(rest, _first_entry(following))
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
        segment.skip_lost(term, resumed.index, offset, entry)
    return term is not None


def _first_entry(segment: Segment) -> Iterator[tuple[int | None, Entry]]:
    """Yields the segment's first entry if it can be read, with no offset: it lies outside the segment being scanned."""
    with suppress(Corruption, FileNotFoundError), closing(segment.file):
        for entry in segment.scan(segment.first_index + 1):
            yield None, entry


def _term_of_lost(count: int, before: int, resumed: Entry, held_records: bool) -> int | None:
    """The term of the lost entries, or None unless it is certain.

    Raft identifies an entry by index and term. With a guessed term, a repair could accept another leader's entry.
    """
    if resumed.term == before:
        return before
    if count > 1:
        return None
    # A term never begins with an ApplicationEntry. So if the next entry is one, the lost entry began its term.
    # And if the lost entry held records, it was one, and belongs to the term before.
    if isinstance(resumed, ApplicationEntry):
        return resumed.term
    return before if held_records else None
