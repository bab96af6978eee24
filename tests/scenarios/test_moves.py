"""Replicas that move between brokers, on the simulated cluster."""

from unittest.mock import patch

import trio

from quorumlog.broker.hosting.replicas import HostedReplicas
from quorumlog.client.internal import send_request
from quorumlog.protocol.requests import MoveReplicas
from tests.simulation.cluster import simulated


@simulated(brokers=5)
async def test_replica_that_is_made_while_it_is_already_leaving_is_deleted_when_the_move_ends(cluster):
    cluster[4].kill()
    cluster[5].kill()
    await cluster.until(lambda: cluster[1].node.cluster_view.alive() == [1, 2, 3])
    async with cluster.client() as log, trio.open_nursery() as tasks:
        await log.create_topic("t", replicas=4)
        partition = cluster.partition_id("t")
        tasks.start_soon(send_request, log, MoveReplicas(partition, [1, 5]))
        await cluster.until(lambda: cluster[1].node.catalog.state.placement(partition).moving)
        with _making_only_what_moves():
            cluster[4].start()
            await cluster.until(lambda: 4 in cluster.replicas(partition))
        assert cluster[4].metastore.row(partition).version == 1
        cluster[5].start()
    await cluster.until(lambda: list(cluster.replicas(partition)) == [1, 5])
    await cluster.until(lambda: not any(str(partition) in str(path) for path in cluster[4].disk.files()))


def _making_only_what_moves():
    """As when a broker that catches up on the catalog applies a topic's creation and its move in one step."""
    missing = HostedReplicas._missing

    def if_moving(replicas, partition, placement):
        return missing(replicas, partition, placement) if placement.moving else None

    return patch.object(HostedReplicas, "_missing", if_moving)
