"""Running the command, and waiting on a cluster."""

import contextlib
import itertools
import json
import subprocess
import sys
import time

from quorumlog import Client, OutcomeUnknown, Unavailable

COMMAND = [sys.executable, "-m", "quorumlog"]
PATIENCE_S = 90  # spent only when a test fails, or the machine is very busy

_numbers = itertools.count()


def run(*arguments, server=None, input=b"", status=0, **options):
    """Run the command to its end, and check what holds for every command."""
    command = [*COMMAND, *map(str, arguments), *(["--server", server] if server else [])]
    done = subprocess.run(command, input=input, capture_output=True, timeout=PATIENCE_S, **options)
    done.stderr = done.stderr.decode()
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def failure(*arguments, **options):
    """The one line with which the command fails."""
    [line] = run(*arguments, status=1, **options).stderr.splitlines()
    return line


@contextlib.contextmanager
def started(*arguments, **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, *map(str, arguments)], **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def connect(address):
    return Client(address, timeout=PATIENCE_S)


def new_name():
    return f"topic-{next(_numbers)}"


def wait_until(condition):
    """The first true result of `condition`. A cluster that cannot answer yet counts as a false one."""
    deadline = time.monotonic() + PATIENCE_S
    while True:
        with contextlib.suppress(Unavailable, OutcomeUnknown):
            if result := condition():
                return result
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def values(client, topic, **options):
    return [record.value for record in client.read(topic, **options)]


def partitions_of(client, topic):
    return [partition for partition in client.status().partitions if partition.topic == topic]


def wait_until_settled(client, topic):
    """The topic's partitions, once each is led by its preferred broker and has every replica in sync."""

    def settled():
        partitions = partitions_of(client, topic)
        if all(it.leader == it.replicas[0] and sorted(it.in_sync) == sorted(it.replicas) for it in partitions):
            return partitions
        return None

    return wait_until(settled)


def quake_lines(count):
    """Lines of JSON with a nested key, of which some values are far more common than others."""
    networks = ["ci"] * 7 + ["nc"] * 4 + ["ak", "ak", "us", "nn", "hv", "uw", "pr", "mb"]
    return [
        json.dumps(
            {"id": n, "properties": {"net": networks[n * n * 31 // 7 % 20], "place": "Pāhala " * (n % 90)}},
            ensure_ascii=False,
        ).encode()
        for n in range(count)
    ]


def by_network(lines):
    groups = {}
    for line in lines:
        groups.setdefault(json.loads(line)["properties"]["net"], []).append(line)
    return groups
