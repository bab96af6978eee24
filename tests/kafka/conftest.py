import pytest

from quorumlog.broker.local_cluster import LocalCluster
from tests.cluster.conftest import client, cluster, topic  # noqa: F401
from tests.cluster.support import check_logs


@pytest.fixture(scope="package")
def shared_cluster():
    with LocalCluster(3, kafka=True) as started:
        yield started
        check_logs(started)
