"""A cluster with `auto_create_topics` makes a topic for its first reader, and never again for one that lost it."""

import msgspec
import pytest

from quorumlog import TopicNotFound
from quorumlog.broker.catalog import state
from quorumlog.broker.catalog.state import CatalogState
from quorumlog.client.internal import send_request
from quorumlog.protocol.requests import Locate
from tests.simulation.cluster import simulated


async def making_topics(cluster):
    for machine in cluster.machines:
        machine.kill()
        machine.settings = machine.settings.model_copy(update={"auto_create_topics": True})
    await cluster.start()


async def names(client):
    return [topic.name for topic in await client.topics()]


@simulated(brokers=1)
async def test_reader_that_tries_again_does_not_bring_back_its_topic(cluster):
    await making_topics(cluster)
    async with cluster.client() as admin, cluster.client() as log, cluster.client() as newcomer:
        async with log.read("t", follow=True) as reader:
            assert await names(admin) == ["t"]
            await admin.delete_topic("t")
            with pytest.raises(TopicNotFound):
                await anext(reader)
        for again in (
            lambda: log.read("t", follow=True),
            lambda: log.consumer("t", group="g"),
            lambda: newcomer.read("t", start=5, follow=True),
            lambda: newcomer.read("t", start={0: 5}, follow=True),
        ):
            with pytest.raises(TopicNotFound):
                async with again():
                    pass
        assert await names(admin) == []
        async with newcomer.consumer("t", group="g"):
            assert await names(admin) == ["t"]


@simulated(brokers=1)
async def test_catalog_remembers_the_newest_deleted_names_until_they_are_used_again(cluster, monkeypatch):
    monkeypatch.setattr(state, "MAX_DELETED_NAMES", 2)
    await making_topics(cluster)
    async with cluster.client() as log:
        for name in "abc":
            await send_request(log, Locate(name, create=True, unless_deleted=True))
            await log.delete_topic(name)
        with pytest.raises(TopicNotFound, match="has been deleted"):
            await send_request(log, Locate("b", create=True, unless_deleted=True))
        await log.append("c", "again")
        assert list(CatalogState(cluster[1].node.catalog.state.encode()).deleted_names) == ["b"]


def test_snapshot_of_a_catalog_without_features_has_only_the_fields_of_the_first_release():
    assert len(msgspec.msgpack.decode(CatalogState().encode()[1:])) == 9
