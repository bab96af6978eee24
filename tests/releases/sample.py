"""Saves what this version stores, for every later one to open: `python -m tests.releases.sample`.

The archive has three brokers' data directories, a backup, and what clients were told of them.
"""

import contextlib
import itertools
import json
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

from quorumlog import Event, PositionConflict, Rejected
from quorumlog.protocol.ids import CATALOG, GROUPS
from quorumlog.tools.local_cluster import ProcessCluster
from tests.kafka.raw import Raw
from tests.processes.support import connect, run, wait_until, wait_until_settled
from tests.protocol.kafka_batches import CODECS, raw_batch, record

FOLDER = Path(__file__).parent
SETTINGS = ("partitions", "replicas", "retention_ms", "retention_bytes", "segment_bytes", "index_keys")
LAST_SEQUENCE = 41


def contents_of(client):
    """Every topic, record and group position, as JSON holds them."""

    def text(data):
        return None if data is None else data.decode("latin-1")

    def records(topic, partition):
        return [
            [it.position, it.timestamp, text(it.key), text(it.value), [[name, text(v)] for name, v in it.headers]]
            for it in client.read(topic, partition=partition)
        ]

    def positions(group):
        return sorted([it.topic, it.partition, it.position] for it in client.describe_group(group).partitions)

    return {
        "topics": {it.name: {name: getattr(it, name) for name in SETTINGS} for it in client.topics()},
        "records": {it.name: [records(it.name, n) for n in range(it.partitions)] for it in client.topics()},
        "groups": {it.name: positions(it.name) for it in client.groups()},
    }


def fill(cluster, client, age):
    """Topics named for `age`, with each kind of batch and of change."""
    orders, carts, trimmed, kafka, gone = (f"{age}-{it}" for it in ("orders", "carts", "trimmed", "kafka", "gone"))
    client.create_topic(orders, partitions=2, replicas=2, segment_bytes=1024)
    for n in range(20):
        odd_ones = [Event(None, headers=[("null", None), ("é", b"\xff")]), Event(b"", timestamp=n)]
        client.append_batch(orders, [b"order %d " % n * 30, *odd_ones], key=f"k{n}")
    client.alter_topic(orders, partitions=3, replicas=3)
    client.append(orders, b"relayed", partition=0, source="outbox", sequence=LAST_SEQUENCE)
    assert client.append(orders, b"again", partition=0, source="outbox", sequence=LAST_SEQUENCE).duplicate
    with contextlib.suppress(PositionConflict):
        client.append(orders, b"too late", partition=0, expected_position=0)
    leader = wait_until_settled(client, orders)[0].leader
    client.transfer_leader(orders, 0, to=leader % 3 + 1)

    client.create_topic(carts, index_keys=True, segment_bytes=1024)
    for n in range(21):
        client.append(carts, b"item %d" % n, key=f"cart-{n % 3}", expected_version=n // 3)

    client.create_topic(trimmed, retention_bytes=2048, segment_bytes=1024)
    for n in range(40):
        client.append(trimmed, bytes(range(n, n + 200)))
    wait_until(lambda: client.positions(trimmed)[0].start)
    client.alter_topic(trimmed, retention_bytes=1 << 30)  # or it might trim more when it is next opened

    client.create_topic(kafka)
    with Raw(cluster.kafka_address_of(cluster.leader(kafka))) as raw:
        for n, codec in enumerate(CODECS):
            records = record(0, codec.encode(), key=b"k", headers=[(b"h", None)]) + record(1, None, delta_ms=5)
            assert not raw.produce(kafka, raw_batch(records, 2, codec=codec, producer=(7, 0, 2 * n))).error_code

    client.create_topic(gone)
    client.delete_topic(gone)
    with client.consumer(orders, group=f"{age}-billing", follow=False) as consumer:
        assert len(list(itertools.islice(consumer, 50))) == 50
    client.reset_group(f"{age}-audit", carts, to=4)


def compact_system_partitions(cluster, client):
    """So that the old topics and groups are in snapshots, and the new ones in logs."""

    def has_snapshot(partition):
        snapshots = cluster.directory(1).glob(f"replicas/{partition}-*/*.snapshot")
        return any(int(it.stem) > 1 for it in snapshots)  # the first holds only the founders

    client.create_topic(name := "x" * 249)
    while not has_snapshot(CATALOG):
        with contextlib.suppress(Rejected):
            client.create_topic(name)
    while not has_snapshot(GROUPS):
        client.reset_group(name, name, to=0)
    client.delete_group(name)
    client.delete_topic(name)


def write(root):
    with ProcessCluster(3, data=root, kafka=True) as cluster, connect(cluster.address) as client:
        fill(cluster, client, "old")
        compact_system_partitions(cluster, client)
        fill(cluster, client, "new")
        run("backup", root / "backup", server=cluster.address)
        client.delete_topic("new-trimmed")
        run("restore", root / "backup", "--topic", "new-trimmed", server=cluster.address)
        for topic in client.topics():
            wait_until_settled(client, topic.name)
        (root / "contents.json").write_text(json.dumps(contents_of(client)))
        cluster.kill(3)  # the other two stop cleanly
    for broker_id in cluster.ids:
        cluster.log_file(broker_id).unlink()


def main():
    name = FOLDER / version("quorumlog")
    if Path(f"{name}.zip").exists():
        raise SystemExit(f"error: {name}.zip exists, and a release's sample is never made again")
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
        print("wrote", shutil.make_archive(name, "zip", scratch))


if __name__ == "__main__":
    main()
