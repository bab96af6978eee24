"""`cluster force-recover`, on the simulated cluster. It breaks Raft's rules on purpose, so the referee is off."""

import pytest
import trio

from quorumlog import Unavailable
from quorumlog.client.internal import send_request
from quorumlog.protocol.ids import CATALOG, GROUPS
from quorumlog.protocol.membership import Loss, label_of
from quorumlog.protocol.replies import Done, Losses
from quorumlog.protocol.requests import ForceRecover, MoveReplicas
from tests.scenarios.failures.support import CALM
from tests.simulation.cluster import simulated
from tests.simulation.faults import wipes

from .changes import values


async def recover(log):
    """All that it asked to give up."""
    accepted, losses = ForceRecover(), []
    while isinstance(reply := await send_request(log, accepted), Losses):
        losses += reply.partitions
        accepted = ForceRecover(accepted.brokers + reply.brokers, [label_of(it.topic, it.partition) for it in losses])
    return losses


@simulated(raft=CALM, refereed=False)
async def test_survivor_goes_on_from_what_it_has_and_the_lost_cannot_return(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        await log.create_topic("single", replicas=1)
        await log.append("single", b"only on 2")
        await log.append("t", b"kept")
        await trio.sleep(1)
        assert await send_request(log, ForceRecover()) == Done()
        with cluster.isolating(3):
            await log.append("t", b"lost")
            cluster[1].kill()
            cluster[2].kill()
            await trio.sleep(2)
    async with cluster.client(only=3) as log:
        expected = [Loss("", 0, 3, 0), Loss("", 1, 3, 0), Loss("t", 0, 3, end=1), Loss("single", 0, None, None)]
        assert await send_request(log, ForceRecover()) == Losses([1, 2], expected)
        assert not cluster[3].node.cluster_view.fenced
        assert await recover(log) == expected
        assert (await log.append("t", b"new")).position == 1
        assert (await log.append("single", b"afresh")).position == 0

    cluster[3].cut_power()
    cluster[3].start()
    await cluster.until(lambda: cluster.leader(CATALOG))
    cluster[1].start()
    cluster[2].start()
    async with cluster.client(only=1, timeout=2) as log:
        with pytest.raises(Unavailable):
            await log.append("t", b"split brain")
    assert cluster.trace.counts["removed broker refused"] == 2

    for machine in cluster.machines[:2]:
        wipes.lose_disk(cluster, machine)
        machine.start()
    async with cluster.client(only=1) as log:
        await cluster.until(lambda: len(cluster.replicas(cluster.partition_id("t"))) == 3)
        await trio.sleep(2)
        cluster[3].kill()
        assert await values(log) == [b"kept", b"new"]


@pytest.mark.thorough
@simulated(brokers=5, raft=CALM, refereed=False)
async def test_freshest_copy_wins_and_the_catalog_goes_back_to_what_the_survivors_have(cluster):
    async with cluster.client() as log:
        await log.create_topic("t", replicas=5)
        await trio.sleep(1)
        with cluster.isolating(4):
            await log.append("t", b"not on 4")
            cluster[5].node.catalog.supervisor.running.receive = lambda *_: None
            await log.create_topic("unheard-of", replicas=1)
            for broker in (1, 2, 3):
                cluster[broker].kill()
        cluster[5].kill()
        cluster[5].start()
        await trio.sleep(3)
    async with cluster.client(only=4) as log:
        assert Loss("t", 0, 5, end=1) in await recover(log)
        assert [topic.name for topic in await log.topics()] == ["t"]
        await cluster.until(lambda: list(cluster.replicas(cluster.partition_id("t"))) == [4, 5])
        await trio.sleep(2)
        assert await values(log, consistency="local") == [b"not on 4"]
        assert len(cluster.replicas(CATALOG)[4].raft.log.configuration.voters) == 2


@pytest.mark.thorough
@simulated(brokers=5, raft=CALM, refereed=False)
async def test_only_partitions_without_a_majority_are_touched(cluster):
    async with cluster.client() as log:
        await log.create_topic("t", partitions=2)
        await send_request(log, MoveReplicas(cluster.partition_id("t", 1), [3, 4, 1]))
        for number in (0, 1):
            await log.append("t", b"%d" % number, partition=number)
        await trio.sleep(1)
        cluster[1].kill()
        cluster[2].kill()
        await trio.sleep(3)
        assert await recover(log) == [Loss("t", 0, 3, end=1)]
        for number in (0, 1):
            await cluster.until(lambda n=number: list(cluster.replicas(cluster.partition_id("t", n))) == [3, 4, 5])
        assert sorted(await values(log)) == [b"0", b"1"]


@pytest.mark.parametrize("what", ["marks", "tail"])
@simulated(brokers=1, raft=CALM, refereed=False)
async def test_copy_that_was_set_aside_is_used_if_it_is_the_last(cluster, what):
    async with cluster.client() as log:
        await log.create_topic("t", index_keys=True)
        written = [b"%d" % n for n in range(10)]
        for value in written:
            await log.append("t", value, key="k")
        assert await values(log, key="k") == written
    if what == "marks":
        wipes.lose_marks(cluster, cluster[1])
    else:
        wipes.lose_tail(cluster, cluster[1], cluster.partition_id("t"))
        wipes.lose_directory(cluster, cluster[1], GROUPS)
    cluster[1].start()
    await trio.sleep(3)
    async with cluster.client() as log:
        assert (await recover(log))[-1] == Loss("t", 0, 1, None)
        left = await values(log, key="k")
        assert left == written if what == "marks" else 0 < len(left) < 10 and left == written[: len(left)]
        await log.append("t", b"next", key="k", expected_version=len(left))
        await log.reset_group("g", "t", to="latest")
