"""A broker gets into the catalog through any broker that it reaches."""

from quorumlog.protocol.ids import CATALOG
from tests.scenarios.failures.support import CALM
from tests.simulation.cluster import simulated


@simulated(raft=CALM)
async def test_broker_that_the_controller_has_not_met_is_registered(cluster):
    controller, joiner = cluster[cluster.leader(CATALOG)], cluster.add()
    with cluster.network.cutting([controller.id], [joiner.id]):
        joiner.start()
        await cluster.until(lambda: joiner.id in controller.node.catalog.state.brokers, within_s=10)
