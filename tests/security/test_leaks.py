"""What a token may not see is in no reply, whatever it asks."""

import pytest
import trio
from kafka.protocol.consumer.metadata import ConsumerProtocolAssignment, ConsumerProtocolSubscription
from msgspec.structs import replace

from quorumlog import PositionConflict
from quorumlog.protocol import requests
from quorumlog.protocol.groups import Offer, SavedPosition, Share
from quorumlog.protocol.kafka_shares import assigned_partitions, offer_within
from quorumlog.protocol.replies import Code
from tests.simulation.cluster import simulated

HIDDEN = b"payroll"


def subscription(version, topics, user_data=None):
    owned = [(topic, [0, 3]) for topic in topics]
    fields = {"owned_partitions": owned, "generation_id": 7, "rack_id": "r"}
    return bytes(ConsumerProtocolSubscription(version, topics, user_data, **fields).encode())


def assignment(topics):
    return bytes(ConsumerProtocolAssignment(0, [(topic, [0]) for topic in topics], HIDDEN).encode())


def join(member, data, kind="consumer"):
    return requests.JoinGroup("billing", member, 0, kind, [Offer("p", data)], 9000, 9000)


@pytest.mark.parametrize("version", range(4))
def test_offer_keeps_all_but_what_may_name_a_hidden_topic(version):
    shows, own = "orders".__eq__, subscription(version, ["orders"], HIDDEN)
    both = subscription(version, ["payroll", "orders"], HIDDEN)
    assert offer_within(both, shows, True) == offer_within(own, shows, False) == subscription(version, ["orders"])
    assert offer_within(own, shows, True) == own
    assert offer_within(both[:12], shows, False) == b""


@pytest.mark.parametrize("kind", ["consumer", "connect"])
@simulated()
async def test_group_shows_only_the_topics_that_the_token_sees(cluster, rig, kind):
    via = await rig.entrance(cluster, "gateway")
    own, other = cluster.partition_id("orders"), cluster.partition_id("payroll")
    async with rig.asking(cluster, "root", via) as root, rig.asking(cluster, "reader", via) as reader:
        await root(requests.CommitPositions("billing", "", 0, [SavedPosition(own, 1), SavedPosition(other, 1)]))
        joined = await root(join("m", subscription(3, ["orders", "payroll"], HIDDEN), kind))
        share = Share("m", [own, other], assignment(["orders", "payroll"]))
        sync = requests.SyncGroup("billing", "m", joined.generation, [share])
        assert len((await root(sync)).positions) == 2
        assert [it.partition for it in (await reader(sync)).positions] == [own]

        assert "payroll" in repr(await root(requests.DescribeGroup("billing")))
        [group] = (await reader(requests.DescribeGroup("billing"))).groups
        assert "payroll" not in repr(group) and other.topic_id not in repr(group)
        assert [it.partition for it in group.positions] == group.members[0].share.partitions == [own]
        assert list(assigned_partitions(group.members[0].share.data)) == [("orders", 0)] * (kind == "consumer")


@simulated()
async def test_leader_of_a_group_is_not_told_what_else_the_members_read(cluster, rig):
    via = await rig.entrance(cluster, "leader")
    async with rig.asking(cluster, "root", via) as root, rig.asking(cluster, "reader", via) as reader:
        own = join("own", subscription(1, ["orders"], b"mine"))
        await reader(own)
        async with trio.open_nursery() as tasks:
            tasks.start_soon(root, join("other", subscription(1, ["orders", "payroll"])))
            await trio.sleep(0.1)
            joined = await reader(replace(own, generation=None))
        assert [it.data for it in joined.members] == [own.offers[0].data, subscription(1, ["orders"])]


@simulated()
async def test_refusal_does_not_turn_an_id_into_a_name(cluster, rig):
    via = await rig.entrance(cluster, "forwarded")
    other = cluster.partition_id("payroll")
    commit = requests.CommitPositions("billing", "", 0, [SavedPosition(other, 1)])
    async with rig.asking(cluster, "reader", via) as ask:
        for request in (
            requests.Fetch(other, 0, 1),
            requests.Positions(other),
            requests.DeleteTopic(other.topic_id),
            commit,
        ):
            assert (refusal := await ask(request)).code is Code.FORBIDDEN and "payroll" not in refusal.message


@pytest.mark.parametrize("way", ["leader", "gateway"])
@simulated()
async def test_conflict_tells_a_version_only_to_a_reader(cluster, rig, way):
    via = await rig.entrance(cluster, way)
    async with rig.client(cluster, "root") as root, rig.client(cluster, "writer", via=via) as writer:
        await root.create_topic("new.keys", index_keys=True)
        for version in range(3):
            await writer.append("new.keys", str(version), key="k", expected_version=version)

        async def conflict(client, **conditions):
            with pytest.raises(PositionConflict) as raised:
                await client.append("new.keys", "late", key="k", **conditions)
            return raised.value

        assert (await conflict(root, expected_version=1)).actual == 3
        for conditions in ({"expected_version": 1}, {"expected_version": 1, "expected_position": 3}):
            withheld = await conflict(writer, **conditions)
            assert withheld.actual == -1 and "3" not in str(withheld)
        assert (await conflict(writer, expected_position=1)).actual == (await writer.positions("new.keys"))[0].end
