import pytest

from quorumlog.broker.local_cluster import LocalCluster
from tests.cluster.support import check_logs, connect


@pytest.fixture(scope="package")
def broker():
    with LocalCluster(1) as cluster:
        yield cluster
        check_logs(cluster)


@pytest.fixture
def log(broker):
    """A client of one broker that has no topics and no groups."""
    with connect(broker.address) as client:
        empty(client)
        yield client


def empty(client):
    for topic in client.topics():
        client.delete_topic(topic.name)
    for group in client.groups():
        client.delete_group(group.name)
