"""The chaos command, as far as it goes without root."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROUNDS = ["pause", "blackout", "flip", "wipe", "replace"]


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_cluster_comes_through_each_kind_of_fault():
    command = [sys.executable, "-m", "tests.chaos", "--loopback", "--seed=1", "--rounds", *ROUNDS]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    assert done.returncode == 0
    faults = ["kill", "pause", "bit flip", "wipe", "join", "removal"]
    for counted in (*faults, "append", "conditional append", "produce", "linearizable read"):
        assert re.search(rf"^{counted} +[1-9]", done.stdout, re.MULTILINE), counted
