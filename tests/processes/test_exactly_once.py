"""Conditions, sources and the index of keys, while real processes are killed."""

import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from hashlib import blake2s
from random import Random

import pytest

from quorumlog import PositionConflict

from .support import connect, new_name, values, wait_until, wait_until_settled

pytestmark = pytest.mark.thorough

WRITERS = 20

# It saves its place only now and then, so after a kill it sends rows again.
RELAY = """
import sqlite3, sys
from quorumlog import Client

server, topic, path = sys.argv[1:]
outbox = sqlite3.connect(path)
with Client(server, timeout=90) as log:
    for (row,) in outbox.execute("SELECT id FROM outbox ORDER BY id").fetchall():
        ack = log.append(topic, str(row), key=str(row % 7), source="outbox", sequence=row)
        print("duplicate" if ack.duplicate else "new", flush=True)
        if row % 50 == 0:
            with outbox:
                outbox.execute("DELETE FROM outbox WHERE id <= ?", [row])
"""


def race(cluster, topic, key_of, condition):
    """Writers that each try for the next number of their key, while the leader is killed and then the next is frozen.

    Returns the log's records, once they are known to be just the appends that were acknowledged, and the conflicts.
    """
    ending, won, lost = threading.Event(), [], []

    def write(client, writer):
        number, attempt = 0, 0
        while not ending.is_set():
            attempt += 1
            value = f"{number} {writer} {attempt}".encode()
            try:
                ack = client.append(topic, value, key=key_of(writer), **{condition: number})
            except PositionConflict as conflict:
                assert conflict.actual > number
                lost.append(value)
                number = conflict.actual
            else:
                won.append((ack.position, value))
                number += 1

    def wait_for_progress():
        goal = len(won) + 3 * WRITERS  # more than could have been under way
        wait_until(lambda: len(won) >= goal or any(writer.done() for writer in writers))

    with ExitStack() as stack:
        clients = [stack.enter_context(connect(cluster.address)) for _ in range(WRITERS)]
        threads = stack.enter_context(ThreadPoolExecutor(WRITERS))
        stack.callback(ending.set)
        writers = [threads.submit(write, client, writer) for writer, client in enumerate(clients)]
        for fail, mend in [(cluster.kill, cluster.start), (cluster.pause, cluster.resume)]:
            wait_for_progress()
            fail(leader := cluster.leader(topic))
            wait_for_progress()
            mend(leader)
        wait_for_progress()
        ending.set()
        for writer in writers:
            writer.result()
        records = list(clients[0].read(topic))
    assert [(record.position, record.value) for record in records] == sorted(won)
    return records, lost


def claimed(record):
    return int(record.value.split()[0])


def check_versions(client, topic, records):
    for key in {record.key for record in records}:
        history = [record for record in records if record.key == key]
        assert list(map(claimed, history)) == list(range(len(history)))
        assert list(client.read(topic, key=key)) == history


def test_each_position_has_one_winner_through_failovers(cluster, topic):
    records, lost = race(cluster, topic, lambda _: None, "expected_position")
    assert list(map(claimed, records)) == list(range(len(records))) and lost


def test_each_version_has_one_winner_and_other_keys_never_conflict_through_failovers(cluster, client):
    """Twelve writers fight over two keys. Eight have a key each, on the same partition."""
    topic = client.create_topic(new_name(), index_keys=True, segment_bytes=16_384).name
    records, lost = race(cluster, topic, lambda n: f"shared-{n % 2}" if n < 12 else f"own-{n}", "expected_version")
    check_versions(client, topic, records)
    assert {int(value.split()[1]) for value in lost} == set(range(12))
    assert len({record.key for record in records}) == 10


def test_relay_that_is_killed_at_random_writes_each_row_once(cluster, client, tmp_path):
    topic, path, random = client.create_topic(new_name(), partitions=3).name, tmp_path / "outbox.db", Random(1)
    rows, outcomes = range(1, 801), Counter()
    with closing(sqlite3.connect(path)) as outbox, outbox:
        outbox.execute("CREATE TABLE outbox (id INTEGER PRIMARY KEY)")
        outbox.executemany("INSERT INTO outbox VALUES (?)", zip(rows))

    command = [sys.executable, "-c", RELAY, cluster.address, topic, path]
    for life in range(8):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as relay:
            outcomes.update(relay.stdout.readline() for _ in range(random.randrange(5, 80)))
            if life == 3:  # what the partitions know of the source must outlive their leader
                cluster.kill(cluster.leader(topic))
            time.sleep(random.random() / 200)  # to any point of an append
            relay.kill()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)

    assert outcomes["duplicate\n"] and outcomes["new\n"]
    written = [list(map(int, values(client, topic, partition=partition))) for partition in range(3)]
    assert sorted(row for each in written for row in each) == list(rows)
    assert all(each == sorted(each) for each in written)


def delete(path):
    path.unlink()


def overwrite(path):
    path.write_bytes(Random(1).randbytes(path.stat().st_size))


def change_a_key(path):
    """The file's summary stays sound."""
    data = path.read_bytes()
    digest = blake2s(b"key-3").digest()[:16]
    assert digest in data
    path.write_bytes(data.replace(digest, bytes(16), 1))


@pytest.mark.parametrize("damage", [delete, overwrite, change_a_key])
def test_index_that_is_damaged_while_its_broker_is_down_is_rebuilt(cluster, client, damage):
    topic = client.create_topic(new_name(), index_keys=True, segment_bytes=4096)
    for version in range(60):
        for key in range(4):
            client.append(topic.name, str(version), key=f"key-{key}")
        if version == 50:  # enough of the log for the index to save what it has in memory
            for _ in range(5):
                client.append(topic.name, bytes(2**20))
    [partition] = wait_until_settled(client, topic.name)
    assert len(values(client, topic.name, key="key-3")) == 60  # so the leader's index is level with its log

    cluster.stop(partition.leader)
    [path] = cluster.directory(partition.leader).glob(f"replicas/{topic.id}-*/keys-*.run")
    damage(path)
    cluster.start(partition.leader)
    wait_until_settled(client, topic.name)  # it leads again, so the answers are from its index

    for key in range(4):
        with pytest.raises(PositionConflict) as conflict:
            client.append(topic.name, "stale", key=f"key-{key}", expected_version=59)
        assert conflict.value.actual == 60
        client.append(topic.name, "60", key=f"key-{key}", expected_version=60)
    check_versions(client, topic.name, [record for record in client.read(topic.name) if record.key])
    assert cluster.leader(topic.name) == partition.leader
