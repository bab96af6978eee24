"""Real brokers that join, leave, die and restart, under a load that checks every record."""

import shutil

import pytest

from quorumlog.cli.status import faults_of
from quorumlog.tools.local_cluster import ProcessCluster, free_ports

from .support import Load, call, check_logs, connect, failure, run, run_json, values, wait_until

pytestmark = pytest.mark.thorough


def wait_until_whole(cluster, brokers):
    """As the last of them sees it, with every replica on one of them."""

    def whole():
        status = client.status()
        placed = {n for it in status.partitions for n in it.replicas + it.learners}
        settled = not run_json("cluster", "moves", by=call, server=cluster.address)
        return settled and not faults_of(status) and [it.id for it in status.brokers] == sorted(placed) == brokers

    with connect(cluster.address_of(brokers[-1])) as client:
        wait_until(whole)


def test_cluster_grows_shrinks_replaces_and_restarts_under_load():
    with ProcessCluster(1) as cluster, connect(cluster.address) as client:

        def operate(*arguments):
            return call(*arguments, server=cluster.address)

        with Load(client, client.create_topic("t", partitions=5, replicas=1)) as load:
            assert [cluster.add(), cluster.add()] == [2, 3]
            assert "topic alter t --replicas 3" in operate("cluster", "rebalance").stderr
            operate("topic", "alter", "t", "--replicas", 3)
            operate("cluster", "moves", "--wait")
            wait_until_whole(cluster, [1, 2, 3])
            load.wait_for_progress()

            assert [cluster.add(), cluster.add()] == [4, 5]
            operate("cluster", "rebalance")
            wait_until_whole(cluster, [1, 2, 3, 4, 5])
            wait_until(lambda: {it.leader for it in client.status().partitions} == {1, 2, 3, 4, 5})

            assert "pass --yes" in failure("cluster", "remove", 1, by=call, server=cluster.address)
            for broker in (1, 2):
                operate("cluster", "remove", broker, "--yes")
                wait_until(lambda broker=broker: broker not in cluster.running())
                assert "has left the cluster" in cluster.log_file(broker).read_text()
                load.wait_for_progress()

            cluster.kill(3)
            assert cluster.add() == 6
            operate("cluster", "remove", 3, "--yes")
            wait_until_whole(cluster, [4, 5, 6])
            flags = ["--id", 3, "--listen", cluster.address_of(3), "--data", cluster.directory(3)]
            assert "broker 3 has been removed" in call_serve(*flags)

            cluster.kill(4)
            shutil.rmtree(cluster.directory(4))
            cluster.start(4)
            wait_until_whole(cluster, [4, 5, 6])

            for broker in (4, 5, 6):
                cluster.stop(broker)
                load.wait_for_progress()
                cluster.start(broker)
                wait_until_whole(cluster, [4, 5, 6])
        check_logs(cluster)


def call_serve(*flags):
    return run("serve", *flags, status=1).stderr.splitlines()[-1]


def test_damaged_metastore_is_set_aside_and_a_lost_majority_is_recovered_from(tmp_path):
    with ProcessCluster(3) as cluster:
        with connect(cluster.address) as client:
            client.create_topic("t")
            client.append("t", b"kept")
        flags = ["--listen", f"127.0.0.1:{free_ports(1)[0]}", "--data", tmp_path, "--join", cluster.address_of(2)]
        assert "give this one an --id of its own" in call_serve(*flags)

        cluster.stop(3)
        (cluster.directory(3) / "metastore.db").write_bytes(b"rot" * 2000)
        cluster.start(3)
        wait_until_whole(cluster, [1, 2, 3])
        assert (cluster.directory(3) / "metastore.db.1.aside").read_bytes() == b"rot" * 2000
        assert len(list(cluster.directory(3).glob("replicas/*.aside"))) == 3

        cluster.kill(1, 2)
        server = cluster.address_of(3)
        wait_until(lambda: call("cluster", "force-recover", "--dry-run", server=server).stdout)
        refused = call("cluster", "force-recover", server=server, status=1)
        assert b"records from position 1 on" in refused.stdout and "pass --yes" in refused.stderr
        call("cluster", "force-recover", "--yes", server=server)
        with connect(server) as client:
            client.append("t", b"new")
            assert values(client, "t") == [b"kept", b"new"]
        check_logs(cluster)
