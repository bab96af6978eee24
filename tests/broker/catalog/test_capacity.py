"""Whatever adds replicas on request keeps to a broker's limit of partitions."""

from unittest.mock import patch

import pytest

from quorumlog import Rejected
from quorumlog.broker.catalog.model import ChangeSettings, QueueMoves
from quorumlog.broker.catalog.planner import plan_repairs

from .test_state import ID, OTHER_ID, add, catalog

ALIVE = [1, 2, 3]


@pytest.fixture
def state():
    """Each broker holds two partitions, and has room for two more."""
    with patch("quorumlog.broker.catalog.capacity.MAX_BROKER_PARTITIONS", 4):
        state = catalog()
        add(state, "a", ID, partitions=3, replicas=1)
        add(state, "b", OTHER_ID, partitions=3, replicas=1)
        yield state


def alter(state, topic_id=ID, partitions=None, replicas=None):
    state.execute(ChangeSettings(topic_id, None, None, None, partitions, replicas, ALIVE))


def check_refused(state, attempt):
    before = state.encode()
    with pytest.raises(Rejected, match="would pass its limit of 4"):
        attempt()
    assert state.encode() == before


@pytest.mark.parametrize("shape", [{"partitions": 10}, {"partitions": 4, "replicas": 3}])
def test_alteration_past_the_limit_is_refused_and_changes_nothing(state, shape):
    check_refused(state, lambda: alter(state, **shape))


@pytest.mark.parametrize("planned", [False, True])
def test_replicas_that_have_been_asked_for_count_before_they_have_moved(state, planned):
    alter(state, replicas=3)
    if planned:
        with patch("quorumlog.broker.catalog.layout.MAX_MOVES", 1):
            state.execute(QueueMoves(plan_repairs(state, ALIVE), state.revision))
        check_refused(state, lambda: add(state, "c", "c" * 32, replicas=1))
    check_refused(state, lambda: alter(state, OTHER_ID, replicas=2))
    alter(state, replicas=3)
    alter(state, replicas=2)
