"""The commands that start clusters of their own."""

import contextlib
import os
import re
import signal
import socket
import subprocess

import pytest

from quorumlog.tools.local_cluster import free_ports

from .support import connect, failure, run, run_json, started, values, wait_until
from .web import Web


def is_free(port):
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


@pytest.fixture
def port():
    """The first of six free ports in a row, with three more for HTTP and three for Kafka."""
    others = 1, 2, 3, 4, 5, 20, 21, 22, 30, 31, 32
    return next(port for port in free_ports(20) if all(is_free(port + n) for n in others))


@contextlib.contextmanager
def dev(*arguments, **options):
    with started("dev", *arguments, **options) as process:
        introduction = ""
        while "Ctrl-C" not in introduction:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            introduction += line.decode()
        yield process, introduction


def test_dev_prints_commands_that_work_outlives_a_broker_and_leaves_nothing_behind(port, tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with dev("--scratch", "--port", port, cwd=tmp_path, env=environment) as (process, introduction):
        commands = "\n".join(re.findall(r"^  (?!curl)(.+)", introduction, re.M))
        output = subprocess.run(["/bin/sh", "-ec", commands], capture_output=True, check=True, text=True).stdout
        assert output.startswith("hello\ncluster ")
        url, path = re.search(r"^  curl (http://[^/]+)(.+)", introduction, re.M).groups()
        assert [record["value"] for record in Web(url).get(path)["records"]] == ["hello"]

        os.kill(int(re.search(rf"127.0.0.1:{port} +\S+ +(\d+)", introduction)[1]), signal.SIGKILL)
        assert process.stderr.readline().startswith(b"broker 1 has ended")
        with connect(f"127.0.0.1:{port + 1}") as client:
            assert values(client, "greetings") == [b"hello"]

        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
    assert all(map(is_free, range(port, port + 3)))
    assert os.listdir(tmp_path) == []


@pytest.mark.thorough
def test_dev_keeps_its_records_across_ctrl_c_also_on_other_ports(port, tmp_path):
    for first, expected in (port, [b"one"]), (port + 3, [b"one", b"two"]):
        flags = "--port", first, "--http-port", port + 20, "--kafka-port", port + 30
        with dev(*flags, cwd=tmp_path) as (process, introduction), connect(f"127.0.0.1:{first}") as client:
            assert f"is kept in {tmp_path / 'quorumlog-dev'}" in introduction
            client.append("orders", expected[-1])
            assert values(client, "orders") == expected
            process.send_signal(signal.SIGINT)
            assert process.wait() == 0
    assert (tmp_path / "quorumlog-dev").stat().st_mode & 0o077 == 0


@pytest.mark.thorough
def test_dev_keeps_its_data_where_it_is_told_and_takes_its_brokers_along_when_killed(port, tmp_path):
    flags = ["--brokers", 1, "--port", port, "--data", tmp_path]
    with dev(*flags), connect(f"127.0.0.1:{port}") as client:
        client.append("orders", "kept")
        assert "in use" in failure("dev", *flags)
    wait_until(lambda: is_free(port))
    assert "holds a cluster of 1" in failure("dev", "--port", port, "--data", tmp_path)
    with dev(*flags) as (process, _), connect(f"127.0.0.1:{port}") as client:
        assert values(client, "orders") == [b"kept"]
        process.terminate()
        assert process.wait() == 0


def test_bench_measures_three_replicas_of_its_own(tmp_path):
    results = run_json("bench", "--partitions", 2, "--records", 5001, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert (results["replicas"], results["size"]) == (3, 256)
    assert [it["records"] for it in [*results["partitions"], results["total"]]] == [2501, 2500, 5001]
    assert results["total"]["mb_per_s"] == pytest.approx(results["total"]["records_per_s"] * 256 / 1e6, abs=0.001)
    assert os.listdir(tmp_path) == []


def test_bench_leaves_a_named_cluster_as_it_was(cluster, client, topic):
    output = run("bench", "--records", 20, server=cluster.address).stdout.decode()
    assert output.startswith("20 records of 256 bytes were appended to 3 replicas")
    assert re.search(r"^total +20 ", output, re.M)
    assert [it.name for it in client.topics()] == [topic]
