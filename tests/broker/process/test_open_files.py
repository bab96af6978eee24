"""Each busy replica keeps a file open, and a shell's usual limit on those is low."""

import resource

import pytest

from quorumlog import Client
from quorumlog.protocol.partitioner import partition_for_key
from quorumlog.testing import LocalCluster

PARTITIONS = 60


@pytest.fixture
def low_soft_limit():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_broker_holds_more_files_than_the_soft_limit_that_it_was_started_with_allows(low_soft_limit):
    keys = {partition_for_key(b"%d" % n, PARTITIONS): b"%d" % n for n in range(1000)}
    with LocalCluster(brokers=1) as cluster, Client(cluster.address, timeout=15) as log:
        log.create_topic("t", partitions=PARTITIONS, index_keys=True)
        for key in keys.values():
            log.append("t", b"first", key=key, expected_version=0)
        assert len(list(log.read("t"))) == PARTITIONS
