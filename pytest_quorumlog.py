"""The pytest plugin. Every pytest run loads it, so it stands outside the package, which is imported only on use."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from quorumlog.testing import LocalCluster


@pytest.fixture
def quorumlog_cluster() -> Iterator["LocalCluster"]:
    """One fresh Quorumlog broker. Connect with `Client(quorumlog_cluster.address)`."""
    from quorumlog.testing import LocalCluster

    with LocalCluster(brokers=1) as cluster:
        yield cluster
