import pytest

from quorumlog.tools.local_cluster import ProcessCluster
from tests.processes.support import check_logs, connect


@pytest.fixture(scope="package")
def broker():
    with ProcessCluster(1) as cluster:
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
