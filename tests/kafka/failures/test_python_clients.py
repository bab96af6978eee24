"""No failure of any request looks like an empty success, to any of Python's clients."""

import pytest

from .outage import outages_of
from .python_clients import Aiokafka, Confluent, KafkaPython
from .steps import check_admin, check_records

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("kind", [Confluent, KafkaPython, Aiokafka])
@pytest.mark.parametrize("check", [check_records, check_admin])
def test_failure_is_retried_or_reported(cluster, client, kind, check):
    with outages_of(cluster) as outage:
        check(kind(outage.address), outage, client)
