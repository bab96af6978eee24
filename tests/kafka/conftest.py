import pytest

from quorumlog.tools.local_cluster import ProcessCluster
from tests.processes.conftest import client, cluster, topic  # noqa: F401
from tests.processes.support import check_logs


@pytest.fixture(scope="package")
def shared_cluster():
    with ProcessCluster(3, kafka=True) as started:
        yield started
        check_logs(started)
