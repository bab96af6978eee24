"""With leases and an election timeout of an hour, no leader changes and no lease ends unless somebody asks."""

import pytest

from quorumlog import Client, Unavailable
from quorumlog.tools.local_cluster import ProcessCluster

from .support import Load, check_logs, connect, new_name, partitions_of, values, wait_until, wait_until_settled


@pytest.fixture(scope="module")
def shared_cluster():
    settings = {"leases": True, "election_timeout_ms": 3_600_000, "heartbeat_interval_ms": 250}
    with ProcessCluster(3, settings=settings) as cluster:
        yield cluster
        check_logs(cluster)


def test_lease_read_needs_no_follower_and_a_linearizable_one_does(cluster, client, topic):
    client.append(topic, "x")
    leader, *followers = wait_until_settled(client, topic)[0].replicas
    with connect(cluster.address_of(leader)) as near, Client(cluster.address_of(leader), timeout=0.5) as hasty:
        assert values(near, topic) == [b"x"]
        for follower in followers:
            cluster.pause(follower)
        assert values(near, topic, consistency="lease") == [b"x"]
        with pytest.raises(Unavailable):
            values(hasty, topic)


def test_sigterm_hands_every_leadership_over_with_no_client_error(cluster, client):
    topic = client.create_topic(new_name(), partitions=6)
    wait_until_settled(client, topic.name)
    leaving = client.status().controller
    with Load(client, topic) as load:
        load.wait_for_progress()
        cluster.stop(leaving)
        load.wait_for_progress()
    wait_until(lambda: {it.leader for it in partitions_of(client, topic.name)} == set(cluster.running()))
    client.create_topic(new_name())  # this needs a controller


@pytest.mark.thorough
def test_deposed_leader_gives_no_stale_lease_read():
    with ProcessCluster(3, settings={"leases": True, "election_timeout_ms": 400}) as cluster:
        with connect(cluster.address) as client:
            client.create_topic("orders")
            client.append("orders", "old")
            leader, follower, _ = wait_until_settled(client, "orders")[0].replicas
        with connect(cluster.address_of(leader)) as near, connect(cluster.address_of(follower)) as far:
            assert values(near, "orders", consistency="lease") == [b"old"]
            cluster.pause(leader)
            far.append("orders", "new")
            cluster.resume(leader)
            assert values(near, "orders", consistency="lease") == [b"old", b"new"]
