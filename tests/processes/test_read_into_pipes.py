"""`read --group` commits only what the reader of its output has taken."""

import os
import resource
import shlex
import socket
import subprocess
import sys

import pytest

from .support import COMMAND, MAX_WAIT_S, new_name, saved_positions, started, text_of

pytestmark = pytest.mark.thorough

SLOW_HEAD = shlex.join([sys.executable, "-c", "import time; print(input()); time.sleep(1.5)"])


@pytest.fixture
def group():
    return new_name()


@pytest.fixture
def pipe(cluster, topic, group):
    """Runs `read --group` with the rest of a shell's line, and gives what that prints."""

    def run(rest):
        line = f"{shlex.join(COMMAND)} read {topic} --group {group} --server {cluster.address} {rest}"
        done = subprocess.run(["bash", "-c", line], capture_output=True, timeout=MAX_WAIT_S)
        assert (done.returncode, done.stderr) == (0, b"")
        return done.stdout

    return run


def fill(client, topic, count):
    lines = [b"%020d" % n for n in range(count)]
    client.append_batch(topic, lines)
    return lines


@pytest.mark.parametrize(
    ("count", "rest"),
    [
        (3, "| head -1"),
        (3, "--follow | head -1"),
        (3, f"| {SLOW_HEAD}"),
        (3, "| (read -r line; echo $line)"),
        (50_000, "| head -1"),
        (50_000, "| cat | head -1"),
    ],
)
def test_reader_that_hangs_up_loses_nothing_and_one_that_reads_all_moves_the_group(
    client, topic, group, pipe, count, rest
):
    lines = fill(client, topic, count)
    assert pipe(rest) == text_of(lines[:1])
    assert pipe("| cat") == text_of(lines)
    assert saved_positions(client, group) == [count]


def test_limit_is_committed_though_its_reader_hangs_up_at_once(client, topic, group, pipe):
    lines = fill(client, topic, 5)
    assert pipe("--limit 2 | head -2") + pipe("--limit 1 | cat") == text_of(lines[:3])
    assert saved_positions(client, group) == [3]


def test_following_read_leaves_its_group_when_the_reader_goes_while_nothing_comes(client, topic, group, pipe):
    lines = fill(client, topic, 1)
    assert pipe("--follow | head -1") == text_of(lines)
    assert client.describe_group(group).members == []


def test_socket_is_treated_as_a_pipe(cluster, client, topic, group):
    lines = fill(client, topic, 3)
    for take, position in (lambda file: file.readline(), 0), (lambda file: file.read(), 3):
        ours, theirs = socket.socketpair()
        with started("read", topic, "--group", group, "--server", cluster.address, stdout=theirs) as reader:
            theirs.close()
            with ours, ours.makefile("rb") as file:
                assert take(file) == text_of(lines[: position or 1])
            assert reader.wait() == 0
        assert saved_positions(client, group) == [position]


def test_file_that_cannot_take_more_has_all_that_was_committed(cluster, client, topic, group, tmp_path):
    lines, path = fill(client, topic, 5000), tmp_path / "out"
    command = ["read", topic, "--group", group, "--server", cluster.address]

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    with path.open("wb") as file, started(*command, stdout=file, preexec_fn=small_disk) as reader:
        assert (reader.wait(), reader.stderr.read()) == (1, b"error: cannot write the output: File too large\n")
    assert (os.path.getsize(path), saved_positions(client, group)) == (50_000, [2000])
    with path.open("wb") as file, started(*command, stdout=file) as reader:
        assert reader.wait() == 0
    assert (path.read_bytes(), saved_positions(client, group)) == (text_of(lines[2000:]), [5000])
