"""Topics that never named a number of replicas get three once the cluster has three brokers."""

import pytest
import trio

from quorumlog.broker.catalog.model import AddTopic, BrokerEntry, EnableFeatures, NoteFounders, RegisterBroker
from quorumlog.broker.catalog.state import CatalogState
from quorumlog.partitions.storage.metastore import Peer
from quorumlog.protocol.cluster import TopicSettings
from quorumlog.protocol.features import FEATURES
from tests.simulation.cluster import Shape, SimulatedCluster


def test_topics_that_named_no_number_of_replicas_grow_to_three():
    async def grow(cluster, log):
        cluster.add()
        await cluster.start()
        await trio.sleep(5)
        status = await log.status()
        return {it.topic: len(it.in_sync) for it in status.partitions}, status.problems

    async def main(cluster):
        cluster[1].start()  # the first topic comes as early as it can
        async with cluster.client() as log:
            await log.create_topic("named", replicas=1)
            await log.create_topic("default", partitions=2)
            await log.create_topic("altered")
            await log.alter_topic("altered", replicas=1)
            await log.append("default", b"kept")
            copies, [problem] = await grow(cluster, log)
            assert copies == {"named": 1, "default": 1, "altered": 1}
            assert (problem.kind, problem.severity) == ("single_copy", "notice")
            assert problem.message == "the cluster has 2 brokers, and only one copy of default"
            await log.create_topic("later")
            assert await grow(cluster, log) == ({"named": 1, "default": 3, "altered": 1, "later": 3}, [])
            cluster[1].kill()
        async with cluster.client() as log:
            assert [record.value async for record in log.read("default")] == [b"kept"]

    SimulatedCluster(Shape(brokers=1)).run(main)


@pytest.mark.parametrize(("brokers_at_upgrade", "replicas"), [(1, 3), (2, 1), (3, 1)])
def test_topic_from_the_first_release_grows_if_it_had_the_default_at_the_upgrade(brokers_at_upgrade, replicas):
    state = CatalogState()
    state.execute(NoteFounders((Peer(1, "1" * 32, "a:1", 0),)))
    state.execute(AddTopic("t", "7" * 32, 1, None, TopicSettings(), [1]))
    assert state.replicas_named == {}  # or a broker of that release could not read the snapshot
    joins = [RegisterBroker(BrokerEntry(n, str(n) * 32, f"a:{n}", 0)) for n in (2, 3)]
    joins.insert(brokers_at_upgrade - 1, EnableFeatures(list(FEATURES)))
    for command in joins:
        state = CatalogState(state.encode())
        state.execute(command)
    assert state.named["t"].describe().replicas == replicas
