import pytest

from quorumlog.broker.local_cluster import LocalCluster

from .support import connect, new_name


@pytest.fixture(scope="package")
def cluster():
    """Three brokers that tests share. A module that breaks or configures brokers has its own fixture of this name."""
    with LocalCluster(3) as cluster:
        yield cluster
        check_logs(cluster)


@pytest.fixture
def client(cluster):
    with connect(cluster.address) as client:
        yield client


@pytest.fixture
def topic(client):
    """The name of a new topic with one partition."""
    return client.create_topic(new_name()).name


def check_logs(cluster):
    for broker_id in cluster.ids:
        log = cluster.log_file(broker_id).read_text()
        assert "Traceback" not in log, log
