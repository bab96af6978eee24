"""What `cluster cancel` leaves of a topic's number of replicas."""

from quorumlog.broker.catalog.model import BeginRemoval, ChangeSettings, NoteMoved, QueueMoves, UndoMoves
from quorumlog.broker.catalog.planner import plan_repairs

from .test_planner import finish, join
from .test_state import FIRST, ID, add, catalog


def test_partition_that_was_regaining_a_replica_still_wants_it():
    state = catalog(3)
    add(state, replicas=3)
    state.execute(BeginRemoval(3, alive=False))
    finish(state)
    join(state, 4)
    state.execute(QueueMoves(plan_repairs(state, [1, 2, 4]), state.revision))
    state.execute(UndoMoves())
    finish(state)
    assert state.placement(FIRST).brokers == [1, 2, 4]


def test_topic_claims_no_more_replicas_than_each_partition_has():
    state = catalog(3)
    add(state, partitions=2, replicas=1)
    state.execute(ChangeSettings(ID, None, None, None, replicas=3))
    state.execute(QueueMoves(plan_repairs(state, [1, 2, 3]), state.revision))
    state.execute(NoteMoved(FIRST, state.placement(FIRST).version))
    state.execute(UndoMoves())
    finish(state)
    assert [len(it.voters) for it in state.topics[ID].placements] == [3, 1]
    assert state.topics[ID].describe().replicas == 1
