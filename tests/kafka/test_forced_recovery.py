"""Real readers that had passed the records which a forced recovery loses read those that get their positions."""

import sqlite3
from contextlib import closing

import pytest

from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.replies import Done
from quorumlog.protocol.requests import MoveReplicas
from quorumlog.tools.backup.remote import Remote
from quorumlog.tools.local_cluster import ProcessCluster
from tests.processes.support import call, connect, wait_until
from tests.processes.web import Web, records_path

LOST, NEW = [b"lost0", b"lost1"], [b"new0", b"new1", b"new2"]


def read_until(consumer, wanted):
    got = set()

    def has_all():
        if (message := consumer.poll(0.1)) and not message.error():
            got.add(message.value())
        return got.issuperset(wanted)

    wait_until(has_all)


@pytest.mark.thorough
def test_kafka_consumers_exports_and_pages_skip_nothing(tmp_path):
    from confluent_kafka import Consumer

    def member(group):
        log.reset_group(group, "t", to="earliest")
        settings = {"group.id": group, "auto.offset.reset": "latest", "heartbeat.interval.ms": 200}
        consumer = Consumer({"bootstrap.servers": cluster.kafka_address_of(1), **settings})
        consumer.subscribe(["t"])
        return closing(consumer)

    with ProcessCluster(3, http=True, kafka=True) as cluster, connect(server := cluster.address_of(1)) as log:
        Remote(log).ask(MoveReplicas(PartitionId(log.create_topic("t", replicas=1).id, 0), [3]), Done)
        log.append_batch("t", LOST)
        call("export", "t", tmp_path / "t.db", server=server)
        web = Web(cluster.url_of(1))
        checkpoint = web.get(records_path("t"))["checkpoint"]
        with member("running") as running:
            read_until(running, LOST)
            running.commit(asynchronous=False)
            cluster.kill(3)
            wait_until(lambda: not log.status().brokers[2].alive)
            call("cluster", "force-recover", "--yes", server=server)
            log.append_batch("t", NEW)
            read_until(running, NEW)

        assert [it["value"].encode() for it in web.get(records_path("t", f"from={checkpoint}"))["records"]] == NEW
        assert "has lost 2 records" in call("export", "t", tmp_path / "t.db", server=server).stderr
        with closing(sqlite3.connect(tmp_path / "t.db")) as database:
            assert [value.encode() for (value,) in database.execute("SELECT value FROM t ORDER BY position")] == NEW
