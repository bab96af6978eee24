"""A real data directory is put back from a copy."""

import shutil

import pytest

from quorumlog.tools.local_cluster import ProcessCluster

from .support import call, check_logs, connect, values, wait_until

pytestmark = pytest.mark.thorough


def test_broker_started_from_a_copy_rejoins_in_the_same_process_and_loses_nothing(tmp_path):
    with ProcessCluster(3, http=True, kafka=True) as cluster, connect(cluster.address) as client:
        client.create_topic("t", index_keys=True)
        client.append("t", b"before", key="k")
        directory = cluster.directory(2)
        cluster.stop(2)
        shutil.copytree(directory, tmp_path / "copy")
        cluster.start(2)
        wait_until(lambda: not client.status().problems)
        cluster.stop(3)
        client.append("t", b"after", key="k")
        cluster.kill(1, 2)
        shutil.rmtree(directory)
        shutil.copytree(tmp_path / "copy", directory)

        cluster.start(3, 2)
        wait_until(lambda: "can only return as a new member" in cluster.log_file(2).read_text())
        cluster.start(1)
        assert values(client, "t") == [b"before", b"after"]
        wait_until(lambda: {problem.kind for problem in client.status().problems} == {"set_aside"})
        with connect(cluster.address_of(2)) as own:
            assert values(own, "t", key="k", consistency="local") == [b"before", b"after"]
        assert call("cluster", "verify", server=cluster.address).stdout.startswith(b"replicas agree")
        assert [it for it in (directory, *directory.rglob("*")) if it.stat().st_mode & 0o077] == []
        cluster.stop(2)
        check_logs(cluster)
