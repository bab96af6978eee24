"""Clients that miss an answer, give up, stay away, or have a wrong idea of the time."""

import pytest
import trio

from quorumlog import OutcomeUnknown, PartitionLost, PositionOutOfRange, Unavailable
from tests.simulation.cluster import simulated

from .support import CALM, others, writing


@pytest.mark.parametrize("trimmed", [False, True], ids=["at once", "after a trim and a full restart"])
@simulated(raft=CALM)
async def test_retry_of_a_batch_whose_ack_was_lost_gets_its_first_position(cluster, trimmed):
    async with writing(cluster, retention_bytes=2048, segment_bytes=1024) as writer:
        leader, ledger = await writer.settled(), cluster.referee.ledgers[writer.partition]

        async def write_once():
            assert (await writer.write(log=unlucky)).position == 1

        async with cluster.client(name="unlucky", timeout=60) as unlucky, trio.open_nursery() as tasks:
            await writer.write(log=unlucky)
            with cluster.network.cutting(cluster.brokers, ["unlucky"], both_ways=False):
                tasks.start_soon(write_once)
                await cluster.until(lambda: len(ledger.values) == 2)
                cluster[leader].cut_power()
                while trimmed and ledger.start_position < 2:
                    await writer.write(1024)
                if trimmed:
                    await cluster.start()
                    await writer.settled()
                    for machine in cluster.machines:
                        machine.cut_power()
                    await cluster.start()
                assert (0, 1) not in writer.acked
        assert cluster.trace.counts["repeat recognised"]
        assert len(ledger.values) == len(writer.acked)


@simulated(raft=CALM)
async def test_consumer_that_retention_has_passed_is_told_the_lost_range_and_may_choose_to_skip(cluster):
    async def consume(**options):
        async with writer.log.consumer("t", group="g", follow=False, **options) as consumer:
            return [record.position async for record in consumer]

    async with writing(cluster, retention_ms=8000) as writer:
        await writer.write(records=2)
        assert await consume() == [0, 1]
        await writer.write(records=3)
        await cluster.until(lambda: cluster.referee.ledgers[writer.partition].start_position == 5)
        await writer.write()
        for _ in range(2):  # the error itself skips nothing
            with pytest.raises(PositionOutOfRange, match="positions 2-4 of t/0"):
                await consume()
        assert await consume(skip_expired=True) == [5]


@pytest.mark.parametrize("timestamp", [0, 1_700_000_000, 32_503_680_000_000], ids=["0", "seconds", "year 3000"])
@simulated(raft=CALM)
async def test_retention_follows_append_time_whatever_records_are_stamped(cluster, timestamp):
    async with writing(cluster, retention_ms=10_000, segment_bytes=1024) as writer:
        ledger = cluster.referee.ledgers[writer.partition]
        for _ in range(3):
            await writer.write(1024, timestamp=timestamp)
        await trio.sleep(9)
        assert [record.timestamp async for record in writer.log.read("t")] == [timestamp] * 3
        await writer.write(timestamp=timestamp)
        await cluster.until(lambda: ledger.start_position == 3, within_s=5)


@pytest.mark.parametrize("fate", ["kill", "cut_power"])
@simulated(raft=CALM)
async def test_append_without_a_quorum_ends_by_its_deadline_and_the_client_stays_usable(cluster, fate):
    async with writing(cluster, timeout=4) as writer:
        await writer.write()
        for broker in others(cluster, await writer.settled()):
            getattr(cluster[broker], fate)()
        for errors in [(OutcomeUnknown, Unavailable), Unavailable]:
            began_s = cluster.now_s
            with pytest.raises(errors, match="majority"):
                await writer.write()
            assert cluster.now_s - began_s == pytest.approx(4, abs=0.1)
        await cluster.start()
        await writer.settled()
        await writer.write()


@simulated(raft=CALM)
async def test_call_that_is_cancelled_in_flight_ends_at_once_and_the_client_stays_usable(cluster):
    async with writing(cluster) as writer:
        async with writer.load():  # until the client goes straight to the leader
            await trio.sleep(5 * cluster.timeout_s)
        leader = await writer.settled()
        log = cluster.replicas(writer.partition)[leader].raft.log
        with cluster.isolating(leader):
            began_s = cluster.now_s
            with trio.move_on_after(0.3) as scope:
                await writer.write()
            assert scope.cancelled_caught and log.last_index == log.commit_index + 1
            assert cluster.now_s - began_s == pytest.approx(0.3, abs=0.01)
        await writer.write()


@simulated(raft=CALM)
async def test_member_that_is_away_until_its_partition_has_moved_cannot_commit(cluster):
    async with writing(cluster) as writer, cluster.client(name="absent") as absent:
        await writer.write(records=3)
        terms = {"group": "g", "auto_commit": False, "session_timeout": 3}
        async with absent.consumer("t", **terms) as first:
            assert [(await anext(first)).position for _ in range(3)] == [0, 1, 2]
            cut = cluster.network.cut(["absent"], cluster.brokers)
            async with writer.log.consumer("t", **terms) as second:
                assert (await anext(second)).position == 0
                await second.commit()
                cluster.network.mend(cut)
                with pytest.raises(PartitionLost):
                    await first.commit()
                assert [it.position for it in (await writer.log.describe_group("g")).partitions] == [1]
