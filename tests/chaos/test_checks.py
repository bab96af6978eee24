"""The checks pass a true history, and reject it once a fault is planted."""

from random import Random

import pytest
from msgspec.structs import replace

from . import checks, porcupine
from .history import ALIEN, Contents, Kind, Operation, Outcome, Place, Stored, bytes_of, value_of

PLAIN, KEYED = Place("plain", 0), Place("keyed", 0, "k")


class Sample:
    """A true history, with its calls by name."""

    def __init__(self):
        self.log = [10, 11, 12, 13, 14, 15]
        self.keyed_log = [20, 21]
        self.start = 0
        self.calls = {
            "batch": Operation(Kind.APPEND, PLAIN, 0, 1, Outcome.OK, [10, 11], [0, 1]),
            "won": Operation(Kind.CONDITIONAL, PLAIN, 2, 5, Outcome.OK, [12], [2], expected=2),
            "beaten": Operation(Kind.CONDITIONAL, PLAIN, 3, 4, Outcome.CONFLICT, [90], expected=2, actual=3),
            "refused": Operation(Kind.APPEND, PLAIN, 6, 7, Outcome.REFUSED, [91]),
            "vanished": Operation(Kind.APPEND, PLAIN, 6, 7, Outcome.UNKNOWN, [92, 93]),
            "late": Operation(Kind.APPEND, PLAIN, 6, 7, Outcome.UNKNOWN, [13]),
            "read": Operation(Kind.READ, PLAIN, 8, 9, Outcome.OK, [11, 12], [1, 2], last=2),
            "produced": Operation(Kind.PRODUCE, PLAIN, 10, 11, Outcome.OK, [14, 15]),
            "scan": Operation(Kind.SCAN, PLAIN, 12, 13, Outcome.OK, [10, 11, 12], [0, 1, 2]),
            "version 0": Operation(Kind.CONDITIONAL, KEYED, 0, 1, Outcome.OK, [20], [0], expected=0),
            "version 1": Operation(Kind.CONDITIONAL, KEYED, 2, 3, Outcome.OK, [21], [1], expected=1),
            "key read": Operation(Kind.READ, KEYED, 4, 5, Outcome.OK, [20, 21], [0, 1], last=8),
        }

    def change(self, name, **fields):
        self.calls[name] = replace(self.calls[name], **fields)

    def recorded(self):
        plain = [Stored(position, value) for position, value in enumerate(self.log) if value is not None]
        keyed = [Stored(position, value, KEYED.key) for position, value in enumerate(self.keyed_log)]
        return list(self.calls.values()), [Contents(PLAIN, plain, self.start), Contents(KEYED.whole, keyed)]


def kinds_of(faults):
    return {fault.partition(":")[0] for fault in faults}


def test_true_history_passes():
    assert list(checks.faults_in(*Sample().recorded())) == []


@pytest.mark.parametrize(
    ("log", "fault"),
    [
        ([10, 11, 12, 13, 14], "lost"),
        ([10, 11, 13, 14, 15], "lost"),
        ([10, 11, 12, 13, 14, 15, 13], "doubled"),
        ([11, 10, 12, 13, 14, 15], "reordered"),
        ([10, 11, 12, 13, 15, 14], "reordered"),
        ([10, 11, 13, 12, 14, 15], "moved to [3]"),
        ([10, 11, 12, 13, 14, 15, 90], "refused, yet present"),
        ([10, 11, 12, 13, 14, 15, 91], "refused, yet present"),
        ([10, 11, 12, 13, 14, 15, 92], "torn batch"),
        ([10, 11, 12, 92, 13, 93, 14, 15], "torn batch"),
        ([10, 11, 12, 13, 14, 15, ALIEN], "never written"),
        ([10, 11, 12, 13, 14, 15, 20], "never written"),
        ([10, 11, 12, None, 14, 15], "gap"),
    ],
)
def test_log_that_belies_the_answers_is_rejected(log, fault):
    sample = Sample()
    sample.log = log
    assert fault in kinds_of(checks.faults_in(*sample.recorded()))


@pytest.mark.parametrize(
    ("name", "fields", "fault"),
    [
        ("scan", {"values": [10, 11, 92]}, "read what is not there"),
        ("scan", {"values": [10, ALIEN, 12], "outcome": Outcome.REFUSED}, "read what is not there"),
        ("scan", {"values": [10, 12], "positions": [0, 2]}, "read with a gap, or out of order"),
        ("refused", {"outcome": Outcome.ERROR}, "unexpected error"),
    ],
)
def test_wrong_answer_is_rejected(name, fields, fault):
    sample = Sample()
    sample.change(name, **fields)
    assert kinds_of(checks.faults_in(*sample.recorded())) == {fault}


def test_retention_excuses_only_what_is_before_the_start():
    sample = Sample()
    del sample.calls["read"], sample.calls["scan"]
    sample.start, sample.log[:2] = 2, [None, None]
    assert list(checks.faults_in(*sample.recorded())) == []
    sample.log[2] = 92
    assert "lost" in kinds_of(checks.faults_in(*sample.recorded()))


def test_any_changed_bit_of_a_value_shows():
    data = bytes_of(1234)
    flipped = [(int.from_bytes(data) ^ 1 << bit).to_bytes(len(data)) for bit in range(8 * len(data))]
    assert value_of(data) == 1234
    assert set(map(value_of, flipped)) == {ALIEN}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("go") / "linearizable"
    porcupine.build(path)
    return path


@pytest.mark.thorough
def test_true_history_is_linearizable(program):
    assert list(porcupine.faults_in(*Sample().recorded(), program)) == []


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        pytest.param("read", {"values": [10, 11], "positions": [0, 1]}, id="stale read"),
        pytest.param("read", {"values": [12], "positions": [2]}, id="short read"),
        pytest.param("read", {"values": [13, 14], "positions": [3, 4]}, id="read of the future"),
        pytest.param("key read", {"values": [20], "positions": [0]}, id="stale read of a key"),
        pytest.param("batch", {"call_ns": 6, "return_ns": 7}, id="append before an earlier one"),
        pytest.param("late", {"call_ns": 12, "return_ns": 13}, id="unknown append before its call"),
        pytest.param("won", {"expected": 1}, id="position ignored"),
        pytest.param("version 1", {"expected": 0}, id="two winners of one version"),
        pytest.param("beaten", {"expected": 3}, id="conflict though the condition held"),
        pytest.param("beaten", {"expected": 1, "actual": 2, "call_ns": 6, "return_ns": 7}, id="stale conflict"),
    ],
)
def test_porcupine_rejects_what_the_final_log_cannot_show(program, name, fields):
    sample = Sample()
    sample.change(name, **fields)
    assert list(checks.faults_in(*sample.recorded())) == []
    assert kinds_of(porcupine.faults_in(*sample.recorded(), program)) == {"not linearizable"}


@pytest.fixture(scope="module")
def long_history():
    """As many calls as a partition gets in half an hour. They overlap, some for long, and many have unknown ends."""
    random, history, log = Random(0), [], []
    for now in range(65_000):
        times = [now + sign * random.randint(0, 100 if random.random() < 0.01 else 2) for sign in (-1, 1)]
        outcome = Outcome.UNKNOWN if random.random() < 0.05 else Outcome.OK
        if random.random() < 0.4:
            history.append(Operation(Kind.READ, PLAIN, *times, Outcome.OK, log[-3:], last=3))
        else:
            history.append(Operation(Kind.APPEND, PLAIN, *times, outcome, [now], [len(log)]))
            log += [now] if outcome is Outcome.OK or random.random() < 0.5 else []
    return history, [Contents(PLAIN, [Stored(*each) for each in enumerate(log)])]


@pytest.mark.thorough
def test_one_stale_read_in_a_long_history_is_found(program, long_history):
    history, contents = long_history
    assert list(porcupine.faults_in(history, contents, program)) == []
    stale = replace(next(op for op in history[50_000:] if op.kind is Kind.READ), call_ns=50_300, return_ns=50_301)
    assert kinds_of(porcupine.faults_in([*history, stale], contents, program)) == {"not linearizable"}


@pytest.mark.thorough
def test_search_that_runs_out_of_time_is_a_failure(program, long_history):
    assert kinds_of(porcupine.faults_in(*long_history, program, timeout_s=0.001)) == {"undecided"}
