"""Backups of three busy brokers, restored into clusters of other sizes, with brokers killed on the way."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from quorumlog.protocol.requests import Restore
from quorumlog.protocol.restoring import Batches
from quorumlog.tools.backup import restore
from quorumlog.tools.backup.remote import Remote
from quorumlog.tools.local_cluster import ProcessCluster
from tests.processes.support import Load, call, check_logs, connect, run, saved_positions, wait_until

pytestmark = pytest.mark.thorough


def records_of(log):
    return [list(log.read("orders", partition=number)) for number in range(3)]


def consume(log, stopping):
    with log.consumer("orders", group="billing") as consumer:
        for _ in consumer.batches(100):
            if stopping.wait(0.05):  # slower than the producer, so that the backup has records left to handle
                return


def check_restored(log, original, ends, positions):
    records = records_of(log)
    assert all(len(found) >= end for found, end in zip(records, ends, strict=True))
    assert records == [whole[: len(found)] for whole, found in zip(original, records, strict=True)]
    resumed = saved_positions(log, "billing")
    assert all(low <= at <= len(found) for low, at, found in zip(positions, resumed, records, strict=True))
    with log.consumer("orders", group="billing", follow=False) as consumer:
        handled = sorted(consumer, key=lambda record: record.partition)
    assert handled and handled == [it for at, found in zip(resumed, records, strict=True) for it in found[at:]]
    assert log.append("orders", b"next", partition=0).position == len(records[0])


def test_backup_under_load_restores_the_same_records_and_groups_resume(tmp_path):
    with ProcessCluster(3) as old, connect(old.address) as log, ThreadPoolExecutor(1) as thread:
        topic, stopping = log.create_topic("orders", partitions=3, segment_bytes=32768), threading.Event()
        log.reset_group("billing", "orders", to="earliest")
        with Load(log, topic) as load:
            consuming = thread.submit(consume, log, stopping)
            try:
                load.wait_for_progress()
                run("backup", tmp_path, server=old.address)
                old.kill(log.status().partitions[0].leader)
                load.wait_for_progress()
                positions = wait_until(lambda: any(found := saved_positions(log, "billing")) and found)
                ends = [held.end for held in log.positions("orders")]
                run("backup", tmp_path, server=old.address)
            finally:
                stopping.set()
            consuming.result()
        original = records_of(log)
        check_logs(old)

    with ProcessCluster(1) as small, connect(small.address) as log:
        assert "has 1 replica; it had 3" in run("restore", tmp_path, server=small.address).stderr
        check_restored(log, original, ends, positions)
        check_logs(small)

    with ProcessCluster(4) as large, connect(large.address) as log:
        ask, steps = Remote.ask, []

        def ask_while_a_leader_dies(remote, request, expected):
            if isinstance(request, Restore) and isinstance(request.step, Batches):
                steps.append(request)
                if len(steps) == 2:
                    large.kill(wait_until(lambda: log.status().partitions[0].leader))
            return ask(remote, request, expected)

        with patch.object(Remote, "ask", ask_while_a_leader_dies), patch.object(restore, "STEP_BYTES", 10_000):
            call("restore", tmp_path, server=large.address)
        assert len(large.running()) == 3 and steps[1].partition.number == 0
        for broker in large.running():
            large.kill(broker)
        large.start(*large.ids)
        check_restored(log, original, ends, positions)
        check_logs(large)
