"""The listener in its process: its settings, its share of the limits, and the rest of the product on its batches."""

import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from quorumlog.tools.local_cluster import ProcessCluster, free_ports
from tests.processes.support import call, check_logs, connect, failure, new_name, values, wait_until
from tests.protocol.kafka_batches import batch, raw_batch, record

from .raw import Raw, fetch_fields, frame, produce_fields

pytestmark = pytest.mark.thorough


def test_wrong_settings_name_their_cure(tmp_path):
    serve = "serve", "--data", tmp_path
    assert "--kafka-advertise with an address" in failure(*serve, "--kafka", "0.0.0.0:9092", "--insecure")
    assert "add --kafka" in failure(*serve, "--kafka-advertise", "broker:9092")
    assert "beyond loopback" in failure(*serve, "--kafka", "0.0.0.0:9092", "--kafka-advertise", "broker:9092")


def test_missing_extra_is_named(tmp_path):
    program = "import sys; sys.modules['aiokafka'] = None; from quorumlog.__main__ import main; main()"
    flags = [f"--{flag}=127.0.0.1:{port}" for flag, port in zip(("listen", "kafka"), free_ports(2), strict=True)]
    done = subprocess.run([sys.executable, "-c", program, "serve", f"--data={tmp_path}", *flags], capture_output=True)
    assert (done.returncode, done.stderr.count(b"\n")) == (1, 1) and b"quorumlog[kafka]" in done.stderr


def test_advertised_address_connection_limit_and_memory_budget():
    settings = {"kafka_advertise": "front.example:9092", "max_connections": 12, "memory_budget_mib": 512}
    with ProcessCluster(1, kafka=True, settings=settings) as cluster:
        with Raw(cluster.kafka_address) as kafka:
            [broker] = kafka.call("Metadata", 8, topics=[]).brokers
            assert (broker.host, broker.port) == ("front.example", 9092)
            kafka.create("t")
        large = batch(bytes(3 << 20))

        def write(_):
            """Together these are several times what the budget has for appends, so they must take turns."""
            with Raw(cluster.kafka_address) as own:
                waits = [own.send("Produce", 8, **produce_fields("t", large)) for _ in range(4)]
                return [wait().responses[0].partition_responses[0].base_offset for wait in waits]

        with ThreadPoolExecutor(8) as threads:
            assert sorted(n for offsets in threads.map(write, range(8)) for n in offsets) == list(range(32))
        crowd = [Raw(cluster.kafka_address) for _ in range(13)]
        wait_until(lambda: "limit of 12 connections" in cluster.log_file(1).read_text())
        for kafka in crowd:
            kafka.socket.close()

        def is_served():
            with Raw(cluster.kafka_address) as kafka:
                kafka.socket.sendall(frame("ApiVersions", 0))
                return not kafka.is_closed()

        wait_until(is_served)
        check_logs(cluster)


def test_second_batch_of_a_new_producer_does_not_pass_a_first_that_failed(cluster, client, topic):
    first, second = batch(b"a", producer=(7, 0, 0)), batch(b"b", producer=(7, 0, 1))
    with Raw(cluster.kafka_address_of(cluster.leader(topic))) as kafka:
        assert kafka.produce(topic, raw_batch(b"junk", 1, producer=(7, 0, 0))).error_code == 87
        # The second is refused with a retriable error: some producers number on after a rejection, and resend it.
        assert [kafka.produce(topic, it).error_code for it in (second, first, second)] == [6, 0, 0]
    assert values(client, topic) == [b"a", b"b"]


def test_busy_partition_does_not_hide_a_record_on_an_idle_one(cluster, client):
    topic = client.create_topic(new_name(), partitions=2).name
    client.append(topic, b"always there", partition=0)
    fields = fetch_fields(topic, [(0, 0), (1, 0)], max_wait_ms=500, min_bytes=1)
    with Raw(cluster.kafka_address_of(1)) as kafka:

        def fetched():
            return [bytes(it.records) for it in kafka.call("Fetch", 11, **fields).responses[0].partitions]

        assert wait_until(lambda: (both := fetched())[0] and both)[1] == b""
        client.append(topic, b"news", partition=1)
        wait_until(lambda: b"news" in fetched()[1])


def test_export_backup_and_restore_keep_kafkas_batches(cluster, client, topic, tmp_path):
    with Raw(cluster.kafka_address_of(1)) as kafka:
        data = raw_batch(record(0, b"a", b"k", [(b"h", None)]) + record(1, b"b"), 2, codec="zstd")
        wait_until(lambda: kafka.produce(topic, data).error_code == 0)
    call("export", topic, tmp_path / "out.db", server=cluster.address)
    with closing(sqlite3.connect(tmp_path / "out.db")) as database:
        assert database.execute(f'select position, key from "{topic}"').fetchall() == [(0, "k"), (1, None)]
    call("backup", tmp_path / "backup", server=cluster.address)
    with ProcessCluster(3, kafka=True) as other, connect(other.address) as restored:
        call("restore", tmp_path / "backup", server=other.address)
        assert list(restored.read(topic)) == list(client.read(topic)) and values(restored, topic) == [b"a", b"b"]
        with Raw(other.kafka_address_of(1)) as kafka:
            assert bytes(wait_until(lambda: kafka.fetch(topic, 0).records)) == data
