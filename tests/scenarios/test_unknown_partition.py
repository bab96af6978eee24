"""A partition number that a topic does not have. Clients check it themselves, so these requests are sent raw."""

import pytest

from quorumlog.protocol.groups import SavedPosition
from quorumlog.protocol.ids import CATALOG, PartitionId
from quorumlog.protocol.replies import Code, Failure
from quorumlog.protocol.requests import (
    Append,
    CommitPositions,
    Consistency,
    Fetch,
    MoveReplicas,
    Positions,
    Restore,
    Summarize,
    TransferLeader,
)
from quorumlog.protocol.restoring import Finish
from tests.scenarios.failures.support import CALM, others
from tests.simulation.cluster import simulated
from tests.simulation.raw import Raw


def requests_for(partition):
    return [
        Append(partition, b""),
        Fetch(partition, 0, 1),
        Fetch(partition, 0, 1, wait=True),
        *(Positions(partition, consistency) for consistency in Consistency),
        Summarize(partition),
        Restore(partition, "origin", Finish(0)),
        TransferLeader(partition, 1),
        MoveReplicas(partition, [1]),
        CommitPositions("g", "", 0, [SavedPosition(partition, 0)]),
    ]


async def topic_known_to_all(cluster, log, partitions):
    topic = await log.create_topic("t", partitions=partitions)
    await log.positions("t")
    await cluster.until(lambda: all("t" in cluster[n].node.catalog.state.named for n in (1, 2, 3)))
    return topic


@pytest.mark.parametrize("number", [2, -1])
@simulated(raft=CALM)
async def test_every_broker_refuses_it_for_good(cluster, number):
    async with cluster.client() as log:
        topic = await topic_known_to_all(cluster, log, 2)
        refusal = Failure(Code.REJECTED, f"there is no partition {number}: topic t has partitions 0-1")
        for broker in (1, 2, 3):
            raw = await Raw.connect(cluster, broker)
            for request in requests_for(PartitionId(topic.id, number)):
                await raw.send(request)
                assert await raw.reply() == refusal, request
        assert await log.groups() == []


@simulated(raft=CALM)
async def test_broker_whose_catalog_is_behind_refuses_no_partition_that_has_been_added(cluster):
    async with cluster.client() as log:
        topic = await topic_known_to_all(cluster, log, 1)
    await cluster.until(lambda: cluster[1].node.cluster_view.leader_of(CATALOG))
    controller = cluster[1].node.cluster_view.leader_of(CATALOG)
    behind = others(cluster, controller)[0]
    raw = await Raw.connect(cluster, behind)
    with cluster.isolating(behind):
        async with cluster.client(only=controller) as log:
            await log.alter_topic("t", partitions=2)
        await raw.send(Positions(PartitionId(topic.id, 1)))
        assert (await raw.reply()).code is Code.NOT_LEADER
