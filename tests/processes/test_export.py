"""`quorumlog export` against real brokers."""

import os
import pty
import time
from contextlib import suppress
from random import Random

import pytest

from quorumlog.tools.export import STEP_RECORDS
from tests.tools.test_export_table import sql

from .support import call, failure, new_name, quake_lines, run, started


def exported(path, table):
    return sql(path, f'SELECT partition, position, timestamp, value FROM "{table}" ORDER BY 1, 2')


def held(client, topic):
    return sorted((it.partition, it.position, it.timestamp, it.value.decode()) for it in client.read(topic))


def test_export_copies_a_topic_and_then_what_is_new(cluster, client, tmp_path):
    topic, path = client.create_topic(new_name(), partitions=3).name, tmp_path / "out.db"
    client.append_batch(topic, quake_lines(50), partition=1)
    done = run("export", topic, path, server=cluster.address, env=os.environ | {"FORCE_COLOR": "1"})
    assert (done.stdout, done.stderr) == (b"", f"exported 50 records to table {topic} of {path}\n")
    for partition in range(3):
        client.append(topic, b"{}", partition=partition)
    assert "exported 3 records" in run("export", topic, path, server=cluster.address).stderr
    assert exported(path, topic) == held(client, topic)
    assert sql(path, f"""SELECT sum(json_extract(value, '$.id')) FROM "{topic}" """) == [(sum(range(50)),)]

    before = exported(path, topic)
    client.delete_topic(topic)
    assert "no topic" in failure("export", topic, tmp_path / "new.db", server=cluster.address)
    client.create_topic(topic, partitions=3)
    client.append_batch(topic, [b"new"] * 100, partition=1)
    assert "an earlier topic" in failure("export", topic, path, server=cluster.address)
    assert (exported(path, topic), os.listdir(tmp_path)) == (before, ["out.db"])


def test_gap_left_by_retention_is_refused_and_a_new_table_starts_after_it(cluster, client, tmp_path):
    topic, path = client.create_topic(new_name(), retention_bytes=4096).name, tmp_path / "out.db"
    call("export", topic, path, server=cluster.address)
    while client.positions(topic)[0].start == 0:
        client.append(topic, os.urandom(500).hex())
    client.alter_topic(topic, retention_bytes=0)
    assert f"a gap, since position 0 of {topic}/0 is gone" in failure(
        "export", topic, path, by=call, server=cluster.address
    )
    call("export", topic, path, "--table", "rest", server=cluster.address)
    assert (exported(path, topic), exported(path, "rest")) == ([], held(client, topic))


def test_progress_bar_shows_on_a_terminal(cluster, client, topic, tmp_path):
    client.append(topic, b"x")
    terminal, its_end = pty.openpty()
    arguments = ["export", topic, tmp_path / "out.db", "--server", cluster.address]
    with open(terminal, "rb", buffering=0) as screen, started(*arguments, stderr=its_end, env=xterm()) as process:
        os.close(its_end)
        shown = b""
        with suppress(OSError):  # how Linux ends a terminal's output
            while more := screen.read(4096):
                shown += more
        assert process.wait() == 0
    assert b"100%" in shown and b"exported 1 record " in shown


def xterm():
    return os.environ | {"TERM": "xterm", "TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1"}


@pytest.mark.thorough
def test_export_that_is_killed_again_and_again_has_each_record_once(cluster, client, tmp_path):
    topic, path, random = client.create_topic(new_name(), partitions=3).name, tmp_path / "out.db", Random(1)
    total = 15 * STEP_RECORDS
    with client.producer(topic) as producer:
        for n in range(total):
            producer.send(b"%d" % n, partition=n % 3)
    run("export", client.create_topic(new_name()).name, path, server=cluster.address)

    counts = []
    for _ in range(5):
        size_bytes = path.stat().st_size
        with started("export", topic, path, "--server", cluster.address) as process:
            while path.stat().st_size < size_bytes + 100_000 and process.poll() is None:
                time.sleep(0.001)  # the file grows in the middle of a commit
            time.sleep(random.choice([0, 0.02]))
        [(count,)] = sql(path, f'SELECT count(*) FROM "{topic}"')
        counts.append(count)
    assert any(0 < count < total for count in counts), counts
    assert f"exported {total - counts[-1]} records" in run("export", topic, path, server=cluster.address).stderr
    assert exported(path, topic) == held(client, topic)
