"""A chain of deltas gives back each snapshot exactly, or nothing."""

from itertools import pairwise
from random import Random

import pytest

from quorumlog.partitions.raft.entries import Configuration, Snapshot
from quorumlog.partitions.records.state import RecordState
from quorumlog.partitions.storage.snapshot_deltas import apply_deltas, delta_of

SOURCES = {f"source number {number}": number for number in range(300)}


def snapshot(index, sources):
    state = RecordState()
    state.end_position, state.sources = index, sources
    return Snapshot(index, 1, Configuration(()), state.encode())


def test_chain_gives_back_every_snapshot():
    random, sources, snapshots = Random(1), dict(SOURCES), []
    for index in range(20):
        for _ in range(random.choice([0, 1, 30])):
            sources[f"source number {random.randrange(400)}"] = random.getrandbits(random.randrange(1, 63))
        snapshots.append(snapshot(index, sources))
    deltas = [delta_of(*pair) for pair in pairwise(snapshots)]
    assert [apply_deltas(snapshots[-1], deltas[first:]) for first in range(19)] == snapshots[:-1]


@pytest.mark.parametrize("later", [dict(list(SOURCES.items())[1:]), dict(list(SOURCES.items())[:-1]), {}])
def test_there_is_no_delta_from_before_a_source_was_forgotten(later):
    assert delta_of(snapshot(1, SOURCES), snapshot(2, later)) is None


@pytest.mark.parametrize("state", [b"", b"\1\x90", b"\1\x91\1", b"state at 3"])
def test_there_is_no_delta_of_a_state_without_a_table(state):
    assert delta_of(Snapshot(1, 1, Configuration(()), state), snapshot(2, SOURCES)) is None


@pytest.mark.parametrize("other", [SOURCES | {"source number 7": 0}, {"a": 1}, {}])
def test_delta_does_not_fit_another_base(other):
    delta = delta_of(snapshot(1, SOURCES), snapshot(2, SOURCES | {"source number 200": 999}))
    assert apply_deltas(snapshot(2, other), [delta]) is None
