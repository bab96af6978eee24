"""The chaos command, as far as it goes without root."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_cluster_comes_through_each_round_once():
    command = [sys.executable, "-m", "tests.chaos", "--loopback", "--seed=1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    assert done.returncode == 0
    for counted in ("kill", "pause", "append", "conditional append", "produce", "linearizable read"):
        assert re.search(rf"^{counted} +[1-9]", done.stdout, re.MULTILINE), counted
