"""Brokers that have lost what they promised, and come back with their usual flags, on the simulated cluster."""

from functools import partial

import pytest
import trio

from quorumlog import Unavailable
from quorumlog.client.internal import send_request
from quorumlog.protocol.ids import CATALOG, GROUPS
from quorumlog.protocol.requests import ListTopics
from tests.scenarios.failures.support import CALM, writing
from tests.simulation.cluster import simulated
from tests.simulation.faults import wipes

from .changes import at_rest, catalog_of


def losses(cluster, machine, partition):
    return {
        "disk": wipes.lose_disk,
        "metastore": wipes.lose_metastore,
        "newest commits": partial(wipes.lose_newest_commits, earlier=wipes.remember_metastore(machine)),
        "marks": wipes.lose_marks,
        "directory": lambda *at: wipes.lose_directory(*at, partition()),
        "catalog": partial(wipes.lose_directory, partition=CATALOG),
    }


@pytest.mark.parametrize(
    "what",
    [
        "disk",
        "newest commits",
        *(pytest.param(it, marks=pytest.mark.thorough) for it in ("metastore", "marks", "directory")),
    ],
)
@simulated(raft=CALM)
async def test_broker_that_forgot_a_commit_helps_nobody_win_without_it(cluster, what):
    lose = losses(cluster, cluster[2], lambda: writer.partition)[what]
    async with writing(cluster) as writer:
        await writer.settled()
        with cluster.isolating(3):
            await writer.write()
            cluster[1].kill()
            lose(cluster, cluster[2])
            cluster[2].start()
        await trio.sleep(6)
        assert cluster.leader(writer.partition) is None
        cluster[1].start()
        await at_rest(cluster)
        problems = [it.message for it in (await writer.log.status()).problems if "t/0" in it.message]
        assert len(problems) == (what not in ("disk", "directory"))
        cluster[1].kill()
        await writer.write()  # the new member votes


@pytest.mark.parametrize("what", ["disk", pytest.param("marks", marks=pytest.mark.thorough)])
@simulated(brokers=2, raft=CALM)
async def test_of_two_voters_the_intact_one_goes_on_once_the_other_says_that_it_is_lost(cluster, what):
    async with writing(cluster) as writer:
        await writer.write()
        losses(cluster, cluster[1], None)[what](cluster, cluster[1])
        await trio.sleep(4)
        assert cluster.leader(writer.partition) is None  # silence is not enough
        cluster[1].start()
        await writer.write()
        await at_rest(cluster)
        assert [len(cluster.referee.ledgers[it].configuration.voters) for it in (CATALOG, GROUPS)] == [2, 2]


@simulated(raft=CALM)
async def test_broker_that_lost_its_catalog_deletes_nothing_and_leads_it_again(cluster):
    async with writing(cluster) as writer:
        await writer.write()
        replica = cluster[1].metastore.row(writer.partition).incarnation
        wipes.lose_directory(cluster, cluster[1], CATALOG)
        cluster[1].start()
        await at_rest(cluster)
        await cluster.until(lambda: cluster.leader(CATALOG) == 1)
        assert [it.name for it in (await send_request(writer.log, ListTopics())).topics] == ["t"]
        assert cluster[1].metastore.row(writer.partition).incarnation == replica


@simulated(brokers=1, raft=CALM)
async def test_founder_of_a_cluster_that_has_grown_founds_no_second(cluster):
    usual = cluster[1].settings
    cluster.add().start()
    cluster.add().start()
    await at_rest(cluster)
    cluster_id = cluster[1].node.welcome.cluster_id
    wipes.lose_disk(cluster, cluster[1])
    await trio.sleep(2)
    cluster[1].settings = usual
    cluster[1].start()
    await at_rest(cluster)
    assert cluster[1].node.welcome.cluster_id == cluster_id
    assert catalog_of(cluster).brokers[1].disk_id == cluster[1].disk_id


@simulated(raft=CALM)
async def test_only_replica_that_is_lost_does_not_begin_again_empty(cluster):
    async with cluster.client(timeout=5) as log:
        await log.create_topic("t", replicas=1)
        await log.append("t", b"gone")
        wipes.lose_disk(cluster, machine := cluster[cluster.leader(cluster.partition_id("t"))])
        machine.start()
        with pytest.raises(Unavailable):
            await log.positions("t")
