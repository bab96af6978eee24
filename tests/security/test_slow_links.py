"""TLS and proofs add round trips to every dial, and each has an election timeout to itself."""

from tests.scenarios.failures.support import CALM
from tests.simulation.cluster import simulated


@simulated(raft=CALM)
async def test_distant_broker_links_up_and_forwards(cluster, rig):
    async with rig.client(cluster, "root") as root:
        await root.create_topic("t")
        await root.append("t", "first")
    distant = cluster[cluster.leader(cluster.partition_id("t")) % 3 + 1]
    distant.kill()
    for other in set(cluster.brokers) - {distant.id}:
        cluster.network.extra_delay_s.update({(distant.id, other): 0.3, (other, distant.id): 0.3})
    distant.start()
    await cluster.until(lambda: distant.node and not distant.node.mesh.unreachable())
    async with rig.client(cluster, "root", via=distant.id) as root:
        assert (await root.append("t", "second")).position == 1
