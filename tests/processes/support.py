"""Running the command, and waiting on a cluster."""

import contextlib
import io
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from quorumlog import Client, OutcomeUnknown, Unavailable
from quorumlog.cli.app import main
from quorumlog.tools.local_cluster import ProcessCluster

COMMAND = [sys.executable, "-m", "quorumlog"]
MAX_WAIT_S = 90  # spent only when a test fails, or the machine is very busy

_numbers = itertools.count()


def run(*arguments, server=None, input=b"", status=0, **options):
    """Run the command to its end, and check what holds for every command."""
    command = [*COMMAND, *map(str, arguments), *(["--server", server] if server else [])]
    done = subprocess.run(command, input=input, capture_output=True, timeout=MAX_WAIT_S, **options)
    done.stderr = done.stderr.decode()
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def call(*arguments, server, status=0):
    """Like `run`, for a client's command with no input, in this process: starting Python is most of what one costs."""
    command, errors = ["quorumlog", *map(str, arguments), "--server", server], io.StringIO()
    with tempfile.TemporaryFile("w+") as output, pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        for name, value in {"argv": command, "stdin": io.StringIO(), "stdout": output, "stderr": errors}.items():
            patch.setattr(sys, name, value)
        patch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.getsignal(number))
        with pytest.raises(SystemExit) as ending:
            main()
        output.seek(0)
        done = subprocess.CompletedProcess(command, ending.value.code or 0, output.buffer.read(), errors.getvalue())
    assert done.returncode == status, done.stderr
    return done


def run_json(*arguments, by=run, **options):
    return json.loads(by(*arguments, "--json", **options).stdout)


def failure(*arguments, by=run, **options):
    """The one line with which the command fails."""
    [line] = by(*arguments, status=1, **options).stderr.splitlines()
    return line


@contextlib.contextmanager
def started(*arguments, **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, *map(str, arguments)], **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def validated_cluster(brokers, **options):
    settings = {"validator": "validators:by_first_word"}  # its module is found in the working directory
    with contextlib.chdir(Path(__file__).parent), ProcessCluster(brokers, settings=settings, **options) as cluster:
        yield cluster


def connect(address):
    return Client(address, timeout=MAX_WAIT_S)


def text_of(lines):
    return b"".join(line + b"\n" for line in lines)


def check_logs(cluster):
    for broker_id in cluster.ids:
        log = cluster.log_file(broker_id).read_text()
        assert "Traceback" not in log, log


def new_name():
    return f"topic-{next(_numbers)}"


def wait_until(condition):
    """The first true result of `condition`. A cluster that cannot answer yet counts as a false one."""
    deadline = time.monotonic() + MAX_WAIT_S
    while True:
        with contextlib.suppress(Unavailable, OutcomeUnknown):
            if result := condition():
                return result
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def values(client, topic, **options):
    return [record.value for record in client.read(topic, **options)]


def saved_positions(client, group):
    return [partition.position for partition in client.describe_group(group).partitions]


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


def log_bytes(cluster, broker_id, topic):
    """How much of a broker's disk a `Topic` takes."""
    total = 0
    for directory in (cluster.directory(broker_id) / "replicas").glob(f"{topic.id}-*"):
        for folder, _, names in os.walk(directory):
            for name in names:
                with contextlib.suppress(FileNotFoundError):  # the broker is deleting files meanwhile
                    total += os.path.getsize(os.path.join(folder, name))
    return total


class Load:
    """A producer that sends numbered records to every partition for as long as the block lasts.

    Leaving raises whatever the producer saw, and checks that each record is there exactly once, in order.
    """

    _BURST = 50
    _MAX_UNACKNOWLEDGED = 2000

    def __init__(self, client, topic):
        self._client = client
        self._topic = topic
        self._producer = client.producer(topic.name)
        self._ending = threading.Event()

    def __enter__(self):
        self._thread = ThreadPoolExecutor(1)
        self._sent = self._thread.submit(self._send)
        return self

    def __exit__(self, kind, *_):
        self._ending.set()
        self._thread.shutdown()
        if kind is None:
            sent, partitions = self._sent.result(), self._topic.partitions
            assert self._producer.acknowledged == sent
            for partition in range(partitions):
                records = self._client.read(self._topic.name, partition=partition)
                found = [(record.position, int(record.value)) for record in records]
                assert found == list(enumerate(range(partition, sent, partitions)))

    def wait_for_progress(self):
        """Wait until more is acknowledged than could have been under way, so that every partition has moved."""
        goal = self._producer.acknowledged + 2 * self._MAX_UNACKNOWLEDGED
        wait_until(lambda: self._producer.acknowledged >= goal or self._sent.done())
        if self._sent.done():
            self._sent.result()

    def _send(self):
        sent = 0
        with self._producer as producer:
            while not self._ending.wait(0.002):  # bursts make many small batches, and several are always in flight
                for number in range(sent, sent + self._BURST):
                    producer.send(b"%d" % number, partition=number % self._topic.partitions)
                sent += self._BURST
                if sent % self._MAX_UNACKNOWLEDGED == 0:
                    producer.flush()
        return sent


def quake_lines(count):
    """Lines of JSON with a nested key, of which some values are far more common than others."""
    networks = ["ci"] * 7 + ["nc"] * 4 + ["ak", "ak", "us", "nn", "hv", "uw", "pr", "mb"]
    return [
        json.dumps(
            {"id": n, "properties": {"net": networks[n * n * 31 // 7 % len(networks)], "place": "Pāhala " * (n % 90)}},
            ensure_ascii=False,
        ).encode()
        for n in range(count)
    ]


def by_network(lines):
    groups = {}
    for line in lines:
        groups.setdefault(json.loads(line)["properties"]["net"], []).append(line)
    return groups
