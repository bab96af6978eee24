"""A partition that was once recovered by force stays usable: beside a stuck replica, and behind a gateway of 0.1.0."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import trio
from msgspec.msgpack import decode, encode

from quorumlog import Unavailable
from quorumlog.broker.groups.group import GroupMembership
from quorumlog.broker.process import dispatch
from quorumlog.client.internal import send_request
from quorumlog.protocol.ids import GROUPS
from quorumlog.protocol.replies import Assigned
from quorumlog.protocol.requests import MoveReplicas
from tests.scenarios.failures.support import CALM
from tests.simulation.cluster import simulated

from .test_epochs import KEPT, LOST, NEW, consumed, deafen, losing_a_tail
from .test_forced_recovery import recover


@contextmanager
def old_gateway():
    """It passes on none of the fields that were added since 0.1.0."""
    assigned = GroupMembership._assigned
    with (
        patch.object(dispatch, "with_cuts", lambda _, respond: respond),
        patch.object(dispatch, "answer_other_epoch", lambda *_: None),
        patch.object(
            GroupMembership, "_assigned", lambda *own: decode(encode(decode(encode(assigned(*own)))[:3]), type=Assigned)
        ),
    ):
        yield


@simulated(brokers=5, raft=CALM, refereed=False)
async def test_leader_whose_replica_of_the_groups_is_stuck_serves_once_the_groups_are_moved_back(cluster):
    async with cluster.client() as log:
        await log.create_topic("t", replicas=2)
        partition = cluster.partition_id("t")
        await send_request(log, MoveReplicas(partition, [4, 3]))
        await log.transfer_leader("t", 0, to=4)
        await log.append_batch("t", LOST)
        assert await consumed(log) == LOST
        await trio.sleep(5)
        assert cluster.leader(GROUPS) != 3
        deafen(cluster, 3, GROUPS)
        cluster[4].kill()
        await trio.sleep(2)
        await recover(log)
        await log.append_batch("t", NEW)
        assert cluster.leader(partition) == 3 and not cluster[3].node.coordinator.store.state.epochs
        assert await consumed(log) == NEW


@simulated(raft=CALM, refereed=False)
async def test_consumer_goes_on_when_its_gateway_is_upgraded(cluster):
    async with cluster.client() as log:
        async with losing_a_tail(cluster, log):
            pass
        consumer = log.consumer("t", group="g")
        with old_gateway():
            await consumer.__aenter__()
            assert [(await anext(consumer)).value for _ in KEPT + NEW] == KEPT + NEW
        for value in (b"later", b"last"):
            await log.append("t", value)
            with trio.fail_after(30):
                assert (await anext(consumer)).value == value
        await consumer.__aexit__(None, None, None)


@simulated(brokers=1)
async def test_source_is_refused_where_it_could_not_show_a_reset(cluster):
    """The outputs would get the names and sequences that they had before it, and be dropped as duplicates."""
    async with cluster.client() as log:
        await log.create_topic("t")
        await log.append("t", b"input")
        await log.reset_group("g", "t", to="earliest")
        with old_gateway():
            async with log.consumer("t", group="g") as consumer:
                record = await anext(consumer)
                with pytest.raises(Unavailable, match="gateway"):
                    consumer.source(record)
