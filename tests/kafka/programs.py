"""Programs of Kafka's world that the tests run."""

import subprocess
import sys
from pathlib import Path

from benchmarks.peers import Peers
from tests.processes.support import MAX_WAIT_S


def peers():
    """Where `python -m benchmarks fetch` puts Kafka's jars."""
    found = Peers(Path(__file__).parents[2] / "benchmarks" / ".peers")
    if missing := found.kafka_missing():
        sys.exit(f"error: {missing}")
    return found


def output_of(command, text=""):
    done = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True, timeout=MAX_WAIT_S)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
