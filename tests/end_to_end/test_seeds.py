"""A fixed set of seeds, and the faults that they must catch. `python -m tests.end_to_end` runs any others."""

from collections import Counter
from functools import cache

import pytest

from tests.simulation.planted import hunt

from . import runner
from .planted import BUGS

SEEDS = range(40)

result_of = cache(runner.run_seed)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=pytest.mark.thorough if n else []) for n in SEEDS])
def test_each_input_has_its_outputs(seed):
    if (result := result_of(seed)).failure:
        pytest.fail(result.report(runner.__package__), pytrace=False)


@pytest.mark.thorough
def test_seeds_run_every_rare_path():
    counts = sum((result_of(seed).counts for seed in SEEDS), Counter())
    assert [path for path in runner.RARE_PATHS if not counts[path]] == []


@pytest.mark.thorough
def test_seed_replays_byte_for_byte():
    assert [runner.run_seed(seed).digest for seed in (2, 1)] == [result_of(seed).digest for seed in (2, 1)]


@pytest.mark.thorough
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", BUGS)
def test_fault_that_is_put_back_is_caught(name):
    assert hunt(BUGS[name], SEEDS, runner)
