"""Brokers that go back in time and cannot tell from their own disks, on the simulated cluster."""

from unittest.mock import patch

import pytest
import trio

from quorumlog import OutcomeUnknown, Unavailable
from quorumlog.broker.peers.rollback import RollbackGuard
from quorumlog.protocol.ids import CATALOG
from tests.scenarios.failures.support import CALM, writing
from tests.simulation.cluster import simulated
from tests.simulation.faults import wipes
from tests.simulation.faults.rollbacks import Copy

from .changes import at_rest, values
from .test_forced_recovery import recover

thorough = pytest.mark.thorough


async def copy_while_stopped(cluster, broker):
    cluster[broker].stop()
    await cluster[broker].exited.wait()
    copy = Copy(cluster[broker])
    await cluster.start()
    await at_rest(cluster)
    return copy


async def copy_unknown_to_broker_3(cluster, log):
    await log.create_topic("t")
    await trio.sleep(3)
    cluster[3].kill()
    await trio.sleep(3)
    return Copy(cluster[2])


async def rejoins(cluster, broker, times=1):
    """As a new member, by itself. Had the referee stepped in, no peer would have told it."""
    disk_id = cluster[broker].disk_id
    cluster[broker].start()
    await cluster.until(lambda: cluster[broker].disk_id != disk_id)
    counts = cluster.trace.counts
    assert (counts["rollback detected"], counts["loss that no peer could tell"]) == (times, 0)


def members(cluster):
    return {(n, row.partition, row.incarnation) for n in cluster.brokers for row in cluster[n].metastore._rows.values()}


@pytest.mark.parametrize("broker", [1, pytest.param(2, marks=thorough)], ids=["leader", "follower"])
@simulated(raft=CALM)
async def test_broker_started_from_a_copy_rejoins_as_a_new_member(cluster, broker):
    async with writing(cluster) as writer:
        await writer.write()
        copy = await copy_while_stopped(cluster, broker)
        await writer.write()
        copy.put_back(cluster)
        await rejoins(cluster, broker)
        await at_rest(cluster)
        assert {problem.kind for problem in (await writer.log.status()).problems} == {"set_aside"}
        cluster[3].kill()
        await writer.write()  # the new member votes


@pytest.mark.parametrize("stopped", [True, pytest.param(False, marks=thorough)], ids=["stopped", "running"])
@pytest.mark.parametrize("lose_touch", ["kill", pytest.param("cut_power", marks=thorough)])
@simulated(raft=CALM)
async def test_peer_that_missed_the_records_and_was_restarted_still_knows(cluster, stopped, lose_touch):
    async with writing(cluster) as writer:
        await writer.settled()
        copy = await copy_while_stopped(cluster, 2) if stopped else Copy(cluster[2])
        if not stopped:
            await writer.write()
            await trio.sleep(3 * cluster.timeout_s)
        getattr(cluster[3], lose_touch)()
        await writer.write()
        cluster[1].kill()
        copy.put_back(cluster)
        cluster[3].start()
        await rejoins(cluster, 2)
        await trio.sleep(5)
        assert cluster.leader(writer.partition) is None
        cluster[1].start()


@thorough
@simulated(raft=CALM)
async def test_copy_of_an_idle_broker_falls_behind_within_a_minute(cluster):
    await trio.sleep(5)
    copy = Copy(cluster[2])
    await trio.sleep(62)
    copy.put_back(cluster)
    await rejoins(cluster, 2)


@thorough
@simulated(raft=CALM)
async def test_copy_that_is_put_back_twice_is_found_out_twice(cluster):
    async with writing(cluster) as writer:
        copy = await copy_while_stopped(cluster, 2)
        for times in (1, 2):
            await writer.write()
            copy.put_back(cluster)
            await rejoins(cluster, 2, times)
            await at_rest(cluster)


@simulated(raft=CALM)
async def test_copy_waits_for_the_peer_that_knows_though_another_answers_first(cluster):
    async with writing(cluster) as writer:
        await writer.settled()
        cluster[3].kill()
        copy = Copy(cluster[2])
        await writer.write()
        await trio.sleep(3 * cluster.timeout_s)  # one for broker 2 to advance, and one for broker 1 to save that
        cluster[1].kill()
        copy.put_back(cluster)
        cluster[3].start()
        cluster[2].start()
        await trio.sleep(cluster.timeout_s / 2)
        cluster[1].start()
        await rejoins(cluster, 2)


@thorough
@simulated(raft=CALM, refereed=False)
async def test_copy_that_ran_unnoticed_is_found_out_when_the_peer_that_knows_returns(cluster):
    """By then it has made more commits than the original did."""
    async with cluster.client() as log:
        await log.create_topic("t")
        await log.append("t", b"kept")
        await trio.sleep(3)
        cluster[3].kill()
        copy = Copy(cluster[2])
        cluster[2].kill()
        cluster[2].start()
        await trio.sleep(4)
        cluster[1].kill()
        reached = cluster[2].metastore._identity.commits
        copy.put_back(cluster)
        cluster[2].start()
        cluster[3].start()
        while cluster[2].metastore._identity.commits <= reached:
            await log.append("t", b"later")
            await trio.sleep(1)
        cluster[1].start()
        await rejoins(cluster, 2)


@simulated(raft=CALM, refereed=False)
async def test_records_that_nobody_could_confirm_are_set_aside_when_their_holder_returns(cluster):
    async with cluster.client() as log:
        copy = await copy_unknown_to_broker_3(cluster, log)
        await log.append("t", b"lost")
        await trio.sleep(1)
        cluster[1].kill()
        copy.put_back(cluster)
        cluster[2].start()
        cluster[3].start()
    async with cluster.client() as log:
        assert (await log.append("t", b"successor")).position == 0
    cluster[1].start()
    await trio.sleep(10)
    [holder] = [path for path, data in cluster[1].disk.files().items() if b"lost" in data]
    assert holder.parent.suffix == ".aside"
    async with cluster.client() as log:
        if cluster.leader(cluster.partition_id("t")) is None:  # both were set aside before either had been replaced
            await recover(log)
        assert await values(log) == [b"successor"]


@simulated(raft=CALM)
async def test_replica_directory_from_before_a_truncation_is_not_taken_for_the_committed_log(cluster):
    async with writing(cluster) as writer:
        await writer.settled()
        async with cluster.client(only=1, timeout=0.5) as log:
            await log.positions("t")
            with cluster.isolating(1):
                for _ in range(2):
                    with pytest.raises((OutcomeUnknown, Unavailable)):
                        await log.append("t", writer.new_value(300))
                copy = Copy(cluster[1])
                await trio.sleep(3)
        await writer.write()
        await writer.settled()
        assert cluster.trace.counts["truncation"]
        before = members(cluster)
        copy.put_back_replica(cluster, writer.partition)
        cluster[1].start()
        await at_rest(cluster)
        assert len(before - members(cluster)) == 1


@simulated(raft=CALM)
async def test_follower_that_lost_a_tail_before_its_mark_covered_it_is_told_by_its_leader(cluster):
    async with writing(cluster) as writer:
        await writer.settled()
        before = members(cluster)
        with cluster.isolating(3):
            await writer.write()
            wipes.lose_unmarked_tail(cluster, cluster[2], writer.partition, entries=1)
        cluster[2].start()
        await cluster.until(lambda: before != members(cluster))
        await at_rest(cluster)
        assert not cluster.trace.counts["loss that no peer could tell"]
        assert len(before - members(cluster)) == 1


@simulated(raft=CALM, refereed=False)
async def test_follower_that_lost_a_tail_is_found_out_by_a_heartbeat_if_its_leader_remembers_nothing_else(cluster):
    """As under a leader of version 0.1.0."""
    async with cluster.client() as log:
        await log.create_topic("t")
        await trio.sleep(3)
        with cluster.isolating(3), patch.object(RollbackGuard, "note_accepted"):
            await log.append("t", b"kept")
            wipes.lose_unmarked_tail(cluster, cluster[2], cluster.partition_id("t"), entries=1)
            before = members(cluster)
        cluster[2].start()
        await cluster.until(lambda: before != members(cluster))
    async with cluster.client(only=2) as log:
        await cluster.until(lambda: 2 in cluster.replicas(cluster.partition_id("t")))
        await trio.sleep(1)
        assert await values(log, consistency="local") == [b"kept"]


@simulated(raft=CALM, refereed=False)
async def test_leader_that_lost_a_tail_helps_nobody_win_without_it_while_the_follower_that_has_it_runs(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        await trio.sleep(3)
        with cluster.isolating(3):
            await log.append("t", b"kept")
            wipes.lose_unmarked_tail(cluster, cluster[1], cluster.partition_id("t"), entries=1)
        with cluster.network.cutting([2], [3]):
            cluster[1].start()
            await log.append("t", b"next")
        assert await values(log) == [b"kept", b"next"]


@simulated(raft=CALM, refereed=False)
async def test_copy_that_no_peer_can_tell_helps_nobody_win_against_a_longer_log_that_is_still_being_opened(cluster):
    async with cluster.client() as log:
        copy = await copy_unknown_to_broker_3(cluster, log)
        with patch.object(RollbackGuard, "_announce"):
            await log.append("t", b"kept")
        cluster[1].kill()
        copy.put_back(cluster)
    cluster[1].disk_latency_s = 0.2
    cluster[1].start()
    await cluster.until(lambda: cluster[1].node)
    cluster[1].hangs_s = [3] * 4
    cluster[2].start()
    cluster[3].start()
    async with cluster.client() as log:
        assert await values(log) == [b"kept"]
    assert not cluster.trace.counts["rollback detected"]


@pytest.mark.parametrize(
    "end", ["cut_power", pytest.param("kill", marks=thorough), pytest.param("stop", marks=thorough)]
)
@simulated(raft=CALM)
async def test_honest_restarts_under_load_replace_no_member(cluster, end):
    async with writing(cluster) as writer, writer.load(pause_s=0.3):
        before = members(cluster)
        for brokers in ([1], [2, 3], [1, 2, 3]):
            await trio.sleep(1.3)
            for broker in brokers:
                getattr(cluster[broker], end)()
            await cluster.until(lambda brokers=brokers: not any(cluster[n].up for n in brokers))
            await cluster.start()
    assert members(cluster) == before


@simulated(raft=CALM)
async def test_vote_is_known_to_the_peers_as_soon_as_it_is_given(cluster):
    await trio.sleep(5)
    copy, leader = Copy(cluster[3]), cluster.leader(CATALOG)
    cluster[leader].kill()
    await cluster.until(lambda: cluster.leader(CATALOG))
    copy.put_back(cluster)
    await rejoins(cluster, 3)


@simulated(brokers=1, raft=CALM)
async def test_full_disk_is_asked_for_no_commit_that_can_be_done_without(cluster):
    await trio.sleep(2)
    cluster[1].disk.full, commits = True, cluster[1].metastore._identity.commits
    await trio.sleep(62)
    assert cluster[1].metastore._identity.commits == commits


@simulated(raft=CALM)
async def test_appends_wait_for_no_commit_of_the_metastore(cluster):
    async with writing(cluster) as writer:
        await writer.settled()
        commits, began_s = cluster[1].metastore._identity.commits, cluster.now_s
        for _ in range(40):
            await writer.write()
        assert cluster[1].metastore._identity.commits - commits <= 1 + (cluster.now_s - began_s) < 10
