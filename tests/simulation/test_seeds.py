"""A fixed set of seeds. `python -m tests.simulation` runs any others."""

import os
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from . import runner
from .__main__ import main
from .runner import RARE_PATHS, run_seed

SEEDS = range(120)
QUICK = 12  # the rest are thorough

result_of = cache(run_seed)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[] if n < QUICK else pytest.mark.thorough) for n in SEEDS])
def test_seed_breaks_no_rule(seed):
    if (result := result_of(seed)).failure:
        pytest.fail(result.report(), pytrace=False)


@pytest.mark.thorough
def test_first_hundred_seeds_run_every_rare_path():
    counts = sum((result_of(seed).counts for seed in SEEDS[:100]), Counter())
    assert [path for path in RARE_PATHS if not counts[path]] == []


def test_seeds_differ_from_each_other():
    assert len({result_of(seed).digest for seed in range(QUICK)}) == QUICK


@pytest.mark.thorough
def test_seeds_give_the_same_trace_in_two_processes():
    def output(hash_seed):
        command = [sys.executable, "-m", "tests.simulation", "0-3", "--trace"]
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        return subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True)

    first = output("1")
    assert "trace digest" in first
    assert first == output("2")


def test_seed_gives_the_same_trace_whatever_ran_before_it():
    assert [run_seed(seed).digest for seed in (2, 1)] == [result_of(seed).digest for seed in (2, 1)]


def test_failure_prints_the_command_that_replays_it(monkeypatch, capsys):
    async def broken(_):
        raise RuntimeError("planted")

    monkeypatch.setattr(runner, "play", broken)
    assert main(["7-9"]) == 1
    assert "Replay it with: python -m tests.simulation 7 --trace" in capsys.readouterr().out
