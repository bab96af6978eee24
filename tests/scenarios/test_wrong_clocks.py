"""A minority of wrong clocks costs no record, and keeps none for ever."""

from functools import partial

import pytest
import trio

from quorumlog.broker.monitoring.metrics import samples_of
from quorumlog.client.internal import send_request
from quorumlog.gateway.monitoring.metrics import Metric
from quorumlog.protocol.batch import Kind
from quorumlog.protocol.columns import Columns
from quorumlog.protocol.ids import CATALOG
from quorumlog.protocol.replies import Appended
from quorumlog.protocol.requests import Append, MoveReplicas
from tests.protocol.support import batch_of
from tests.simulation.cluster import simulated

DAY_MS = 86_400_000


async def new_topic(cluster, log, **settings):
    """Gives the machine that leads it."""
    await log.create_topic("t", retention_ms=7 * DAY_MS, **settings)
    return cluster[await cluster.until(partial(cluster.leader, cluster.partition_id("t")))]


async def start_after(cluster, log, days=0):
    for machine in cluster.machines:
        machine.wall_offset_ms += days * DAY_MS
    await trio.sleep(6)
    return (await log.positions("t"))[0].start


@pytest.mark.parametrize("replicas", [1, 3])
@simulated()
async def test_leader_whose_date_is_ahead_expires_nothing_early_or_late(cluster, replicas):
    async with cluster.client() as log:
        leader = await new_topic(cluster, log, replicas=replicas)
        await log.append("t", b"before")
        leader.wall_offset_ms = 30 * DAY_MS
        await log.append("t", b"after")
        assert await start_after(cluster, log) == 0
        assert len(cluster.replicas(cluster.partition_id("t"))[leader.id].journal.segments) <= 2
        leader.wall_offset_ms = 0
        assert await start_after(cluster, log) == 0
        assert await start_after(cluster, log, days=8) == 2


@pytest.mark.parametrize("then", ["corrected", "restarted", "replaced"])
@simulated()
async def test_records_of_a_leader_that_was_behind_last_their_time(cluster, then):
    async with cluster.client() as log:
        leader = await new_topic(cluster, log)
        leader.wall_offset_ms = -30 * DAY_MS
        await log.append("t", b"kept")
        leader.wall_offset_ms = 0
        if then != "corrected":
            leader.kill()
        if then == "restarted":
            await cluster.start()
        assert await start_after(cluster, log, days=6) == 0
        assert await start_after(cluster, log, days=2) == 1


@pytest.mark.parametrize("days", [-30, 400])
@simulated()
async def test_two_clocks_that_disagree_expire_nothing_until_they_agree(cluster, days):
    async with cluster.client() as log:
        leader = await new_topic(cluster, log)
        cluster[leader.id % 3 + 1].kill()
        await log.append("t", b"before")
        leader.wall_offset_ms = days * DAY_MS
        await trio.sleep(1)
        await log.append("t", b"after")
        assert await start_after(cluster, log) == 0
        leader.wall_offset_ms = 0
        assert await start_after(cluster, log) == 0
        assert await start_after(cluster, log, days=8) == 2


@simulated()
async def test_clocks_that_are_ahead_in_turn_make_no_majority(cluster):
    async with cluster.client() as log:
        leader = await new_topic(cluster, log)
        await log.append("t", b"kept")
        other, replica = cluster[leader.id % 3 + 1], cluster.replicas(cluster.partition_id("t"))[leader.id]
        replica.roll()
        other.wall_offset_ms = 30 * DAY_MS
        await trio.sleep(4)
        other.wall_offset_ms, leader.wall_offset_ms = 0, 30 * DAY_MS
        cluster.records(replica.id, leader.id).trimmer.enforce_retention()  # before the other's next heartbeat
        assert await start_after(cluster, log) == 0


@simulated(brokers=2)
async def test_only_replica_whose_date_is_ahead_expires_nothing_while_its_peer_restarts(cluster):
    async with cluster.client() as log:
        await trio.sleep(3)
        wrong = cluster[cluster.leader(CATALOG)]
        await log.create_topic("t", retention_ms=7 * DAY_MS, replicas=1)
        await send_request(log, MoveReplicas(cluster.partition_id("t"), [wrong.id]))
        await log.append("t", b"kept")
        replica = cluster.replicas(cluster.partition_id("t"))[wrong.id]
        replica.roll()
        wrong.wall_offset_ms = 30 * DAY_MS
        assert await start_after(cluster, log) == 0
        peer = cluster[3 - wrong.id]
        peer.kill()
        await trio.sleep(0.01)
        cluster.records(replica.id, wrong.id).trimmer.enforce_retention()
        peer.start()
        assert await start_after(cluster, log) == 0


@simulated(brokers=2)
async def test_records_of_an_only_replica_that_was_behind_while_its_peer_was_down_last_their_time(cluster):
    async with cluster.client() as log:
        leader = await new_topic(cluster, log, replicas=1)
        await log.positions("t")
        cluster[3 - leader.id].kill()
        await trio.sleep(3)
        leader.wall_offset_ms = -30 * DAY_MS
        await log.append("t", b"kept")
        leader.wall_offset_ms = 0
        await cluster.start()
        assert await start_after(cluster, log, days=6) == 0
        assert await start_after(cluster, log, days=2) == 1


@simulated()
async def test_record_appended_as_every_machine_wakes_from_sleep_is_new(cluster):
    async with cluster.client() as log:
        await new_topic(cluster, log)
        for machine in cluster.machines:
            machine.wall_offset_ms = 30 * DAY_MS
        await log.append("t", b"kept")
        assert await start_after(cluster, log) == 0


@simulated(brokers=1)
async def test_date_that_keeps_jumping_makes_no_resend_be_written_twice(cluster):
    async with cluster.client() as log:
        await log.create_topic("t")
        await log.append("t", b"first")
        request = Append(cluster.partition_id("t"), batch_of(Columns((), [b"once"], [0]), producer_id=7))
        records, answers = cluster.records(request.partition, 1), []
        records.appends.append(request, answers.append)
        for n in range(40):
            cluster[1].wall_offset_ms += DAY_MS
            await log.append("t", f"other {n}")
        records.appends.append(request, answers.append)
        await cluster.until(lambda: len(answers) == 2)
        assert answers == [Appended(Kind.RECORDS, 1)] * 2


@simulated()
async def test_status_names_the_broker_whose_clock_is_far_off(cluster):
    def offsets_s():
        samples = [it for machine in cluster.machines for it in samples_of(machine.node.metric_sources)]
        return [round(value) for metric, _, value in samples if metric is Metric.CLOCK_OFFSET_SECONDS]

    async with cluster.client() as log:
        cluster[2].wall_offset_ms, cluster[3].wall_offset_ms = -30 * DAY_MS, 100
        await trio.sleep(1)
        [problem] = (await log.status()).problems
        assert (problem.kind, problem.severity, problem.broker) == ("clock_skew", "warning", 2)
        assert problem.message == "the clock of broker 2 is 30 days, 0:00:00 behind brokers 1, 3"
        assert offsets_s() == [0, -30 * 86_400, 0]
        cluster[2].wall_offset_ms = 0
        await trio.sleep(1)
        assert (await log.status()).problems == []
