"""A command whose reader has gone, as `head` does, ends quietly."""

import os
import subprocess

import pytest

from quorumlog.testing import LocalCluster
from tests.processes.support import COMMAND, MAX_WAIT_S


@pytest.mark.thorough
def test_command_exits_with_0_and_says_nothing():
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    reading, writing = os.pipe()
    os.close(reading)
    with LocalCluster(brokers=1) as cluster, open(writing, "wb") as closed:
        environment = buffered | {"QUORUMLOG_SERVER": cluster.address}
        for arguments in ("--version", "status", "cluster verify"):
            command = [*COMMAND, *arguments.split()]
            done = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, env=environment, timeout=MAX_WAIT_S)
            assert (arguments, done.returncode, done.stderr) == (arguments, 0, b"")
