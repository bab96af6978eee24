"""Flipped bits in real files, and `quorumlog cluster verify`."""

import os

import pytest

from quorumlog.tools.local_cluster import ProcessCluster

from .support import call, check_logs, connect, values, wait_until

pytestmark = pytest.mark.thorough


def segments(cluster, broker, topic):
    return sorted(cluster.directory(broker).glob(f"replicas/{topic.id}-*/*.log"))


def test_three_replicas_damaged_in_different_segments_heal_and_verify():
    written = [os.urandom(2000) for _ in range(20)]
    with ProcessCluster(3) as cluster, connect(cluster.address) as client:
        topic = client.create_topic("t", segment_bytes=8192)
        for value in written:
            client.append("t", value)
        for broker in cluster.ids:
            with connect(cluster.address_of(broker)) as own:
                wait_until(lambda own=own: values(own, "t", consistency="local") == written)
        cluster.kill(*cluster.ids)
        good = [path.read_bytes() for path in segments(cluster, 1, topic)]
        for broker, place in ((1, 0), (2, 1), (3, -1)):
            damaged = bytearray(good[place])
            damaged[1000] ^= 1
            segments(cluster, broker, topic)[place].write_bytes(damaged)

        cluster.start(*cluster.ids)
        assert values(client, "t") == written
        wait_until(lambda: not client.status().problems)
        assert call("cluster", "verify", server=cluster.address).stdout.startswith(b"replicas agree")
        for broker in cluster.ids:
            healed = [path.read_bytes() for path in segments(cluster, broker, topic)]
            assert [now[: len(before)] for now, before in zip(healed, good, strict=False)] == good

        cluster.kill(3)
        done = call("cluster", "verify", server=cluster.address, status=1)
        assert b"t/0 on broker 3 could not be compared" in done.stdout
        check_logs(cluster)
