"""The fuzzer's checks, on a fixed set of damaged inputs."""

import tracemalloc
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.msgpack import encode

from tests.protocol.support import repeatable

from . import segments
from .targets import TARGETS, attempt

each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def edits_for(target):
    added = st.binary(max_size=4) | st.sampled_from(target.WORDS)
    return st.lists(st.tuples(st.integers(0, 1000), st.integers(0, 4), added), min_size=1, max_size=3)


def traced_attempt(target, data):
    tracemalloc.start()
    try:
        return attempt(target, data)
    finally:
        tracemalloc.stop()


def edited(data, edits):
    for place, removed, added in edits:
        at = place % (len(data) + 1)
        data = data[:at] + added + data[at + removed :]
    return data


@each_target
def test_seeds_are_valid(target):
    assert [seed for seed in target.seeds() if not traced_attempt(target, seed)] == []


@each_target
def test_damaged_input_is_refused_or_parsed_within_bounds(target):
    outcomes = set()

    @repeatable
    @given(st.sampled_from(list(target.seeds())), edits_for(target))
    def parse(seed, edits):
        outcomes.add(traced_attempt(target, edited(seed, edits)))

    parse()
    assert outcomes == {True, False}


@repeatable
@given(edits_for(segments))
def test_damaged_segment_gives_only_entries_that_were_written(edits):
    written = segments.file_of(map(encode, segments.ENTRIES))
    damaged = edited(written, edits)
    _, entries, whole = segments.scan(damaged)
    assert entries == segments.ENTRIES[: len(entries)]
    assert not whole or written.startswith(damaged)


def test_entry_that_nests_without_end_is_damage():
    _, entries, whole = segments.scan(segments.file_of([b"\x94\1\1\1" + b"\x91" * 5000 + b"\0"]))
    assert (entries, whole) == ([], False)


def test_large_allocation_is_a_finding_even_if_it_is_freed():
    greedy = SimpleNamespace(parse=lambda data: bool(data * 2000), MAX_ALLOCATED_BYTES=1000)
    with pytest.raises(AssertionError, match="of memory"):
        traced_attempt(greedy, b"x")
