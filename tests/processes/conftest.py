import pytest

from quorumlog.cli.status import faults_of
from quorumlog.tools.local_cluster import ProcessCluster

from .support import check_logs, connect, new_name, wait_until
from .web import listening


@pytest.fixture(scope="package")
def shared_cluster():
    with ProcessCluster(3) as cluster:
        yield cluster
        check_logs(cluster)


@pytest.fixture
def cluster(shared_cluster):
    """Three healthy brokers. A test may end or pause them; a module that needs settings overrides `shared_cluster`."""
    for broker_id in shared_cluster.running():
        shared_cluster.resume(broker_id)
    shared_cluster.start(*set(shared_cluster.ids) - set(shared_cluster.running()))
    with connect(shared_cluster.address) as client:
        for topic in client.topics():
            client.delete_topic(topic.name)
    for broker_id in shared_cluster.ids:
        with connect(shared_cluster.address_of(broker_id)) as client:
            wait_until(lambda: not faults_of(client.status()))
    return shared_cluster


@pytest.fixture
def client(cluster):
    with connect(cluster.address) as client:
        yield client


@pytest.fixture
def topic(client):
    """The name of a new topic with one partition."""
    return client.create_topic(new_name()).name


@pytest.fixture
def web(cluster, caplog):
    """The HTTP API, as broker 1 would serve it."""
    with listening(cluster.address_of(1)) as web:
        yield web
    assert not [record for record in caplog.get_records("call") if record.exc_info]
