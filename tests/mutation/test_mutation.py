"""The mutation command can fail, and its explanations still fit the source. `python -m tests.mutation` runs it all."""

import ast
import subprocess
import sys
import tomllib

import pytest

from .__main__ import EXPLANATIONS, ROOT, Tally
from .mutants import mutants_of
from .source import Source

THROTTLE = "partitions/raft/throttle.py"


def names(text):
    return [(mutant.function, mutant.change) for mutant in mutants_of(ast.parse(text))]


def test_every_explanation_names_a_mutant_and_gives_a_reason():
    for path, functions in tomllib.loads(EXPLANATIONS.read_text()).items():
        explained = {(name, change) for name, changes in functions.items() for change, why in changes.items() if why}
        assert explained - set(names((ROOT / path).read_text())) == set(), path
        assert len(explained) == sum(map(len, functions.values()))


def test_mutants_are_named_by_their_text_wherever_it_stands():
    function = "def f(a, b):\n    assert a > 0\n    g(a)\n    g(a)\n    return a < b and b\n"
    changes = ["g(a) => pass", "g(a) => pass #2", "a < b => True", "a < b => a <= b", "b => True"]
    assert names(function) == names("\n\nX = 1\n" + function) == [("f", change) for change in changes]


def test_explanation_of_a_mutant_that_is_killed_fails_the_command():
    source = Source(THROTTLE)
    first, *others = source.mutants
    for killer, passed in [(None, True), ("a test", False)]:
        tally = Tally({THROTTLE: {first.function: {first.change: "a reason"}}})
        tally.add(source, {first: killer} | dict.fromkeys(others, "a test"))
        assert tally.passed == passed


@pytest.mark.thorough
def test_survivors_fail_the_command_until_a_test_kills_them(tmp_path):
    def run(test):
        tests = ["--tests", f"tests/partitions/raft/test_throttle.py::{test}"]
        command = [sys.executable, "-m", "tests.mutation", THROTTLE, "--cache", tmp_path, *tests]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        return result.returncode, result.stdout.splitlines()[-1]

    weak, strong = "test_chunks_of_a_snapshot_are_charged", "test_senders_take_turns_and_idle_time_earns_nothing"
    assert run(weak) == (1, "in all: 4 mutants, 0 killed, 0 explained, 4 survived")
    assert run(strong) == (0, "in all: 4 mutants, 4 killed, 0 explained, 0 survived")
    assert run(weak)[0] == 1  # a kill is remembered only while the test is there
