"""`quorumlog append` stores what its input means, or says what would; and it loses no line that it has read."""

import fcntl
import gzip
import json
import os
import re
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from quorumlog import Event

from .support import (
    MAX_WAIT_S,
    call,
    check_logs,
    connect,
    failure,
    new_name,
    run,
    started,
    text_of,
    validated_cluster,
    values,
    wait_until,
)

ROWS = [{"id": "007", "note": "é, b"}, {"id": "8", "note": "c"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("data", "name"),
    [
        (gzip.compress(LINES.encode()), "gzip"),
        (LINES.encode("utf-16"), "UTF-16"),
        (LINES.encode("utf-16-be"), "UTF-16"),
        (LINES.replace("\n", "\r").encode(), "CR alone"),
        (json.dumps(ROWS).encode(), "JSON array"),
        ("\n".join(json.dumps(row, indent=2) for row in ROWS).encode(), "spans several lines"),
        ('\ufeffid,note\r\n007,"é, b"\r\n8,c\r\n'.encode(), "CSV"),
        ("id\tnote\n007\té, b\n8\tc\n".encode(), "TSV"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_other_format_is_named_with_a_command_that_works(cluster, client, topic, tmp_path, data, name):
    (path := tmp_path / "my rows").write_bytes(data)
    line = failure("append", topic, path, "--key-field", "id", by=call, server=cluster.address)
    assert name in line and values(client, topic) == []
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(re.search("run `(.+?)`", line)[1], shell=True, check=True, env=environment, timeout=MAX_WAIT_S)
    assert [(it.key.decode(), json.loads(it.value)) for it in client.read(topic)] == [(row["id"], row) for row in ROWS]


def test_json_copies_whole_records(cluster, client, tmp_path):
    source, copy, same, narrow = (client.create_topic(new_name(), partitions=n).name for n in (2, 2, 2, 1))
    headers = [("a", b"\xff"), ("a", None), ("é", "")]
    client.append_batch(
        source, [Event(None, headers=headers, timestamp=0), Event(""), Event(b"\0\xff\r\n")], partition=1
    )
    client.append(source, "x" + "\0" * 1_000_000, key=b"\xfe", timestamp=7)
    path = tmp_path / "records"

    def copied(topic, *flags):
        call("append", topic, path, "--json", *flags, server=cluster.address)
        return sorted(call("read", topic, "--json", server=cluster.address).stdout.splitlines())

    path.write_bytes(call("read", source, "--json", server=cluster.address).stdout)
    assert copied(copy) == sorted(path.read_bytes().splitlines())
    assert len(copied(narrow)) == 4

    stray = 1 - client.append(source, "", key="k").partition
    path.write_text(json.dumps({"partition": stray, "key": "k", "value": "v"}))
    copied(same)
    copied(same, "--keep-partition", "--header", "mended=1")
    assert {it.partition: it.headers for it in client.read(same)} == {1 - stray: (), stray: (("mended", b"1"),)}


def test_absent_partition_is_refused_without_any_input(cluster, topic):
    assert "only partition 0" in failure("append", topic, os.devnull, "--partition", 9, by=call, server=cluster.address)


@pytest.mark.thorough
def test_non_blocking_pipe_is_read_to_its_end(cluster, client, topic):
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    with started("append", topic, "--server", cluster.address, stdin=reading) as writer:
        os.close(reading)
        os.write(writing, b"one\ntw")
        wait_until(lambda: values(client, topic))
        os.write(writing, b"o\n")
        os.close(writing)
        assert writer.wait() == 0
    assert values(client, topic) == [b"one", b"two"]


@pytest.mark.thorough
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_stores_every_whole_line_that_was_read(cluster, client, topic, number):
    lines = [b"%d" % n for n in range(5000)]
    with started("append", topic, "--server", cluster.address) as writer:
        os.write(writer.stdin.fileno(), text_of(lines[:1]))
        wait_until(lambda: values(client, topic))
        for broker in cluster.ids:
            cluster.pause(broker)
        os.write(writer.stdin.fileno(), text_of(lines[1:]) + b"half a li")
        wait_until(lambda: not any(fcntl.ioctl(writer.stdin, termios.FIONREAD, bytes(4))))
        writer.send_signal(number)
        for broker in cluster.ids:
            cluster.resume(broker)
        assert writer.wait() == 130
        assert writer.stderr.read().decode().strip() == f"interrupted; appended 5000 records to {topic}"
    assert values(client, topic) == lines


@pytest.mark.thorough
def test_validator_s_verdicts_are_counted_and_a_rejection_names_its_line_while_the_pipe_is_idle():
    with validated_cluster(1) as cluster, connect(cluster.address) as client:
        client.create_topic("t")
        done = run("append", "t", server=cluster.address, input=text_of([b"ok"] * 1000 + [b"skip"]))
        assert done.stderr == "appended 1000 records to t, and the validator skipped 1\n"
        with started("append", "t", "--server", cluster.address) as writer:
            os.write(writer.stdin.fileno(), b"\na\n\n\nb\nerror \x1b[2J\n\nc\n")
            assert writer.wait(MAX_WAIT_S) == 1
            said = writer.stderr.read().decode()
        assert said == "error: line 6 was rejected: t takes no error \\x1b[2J; appended 2 records to t\n"
        check_logs(cluster)
