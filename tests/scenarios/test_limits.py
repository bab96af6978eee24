"""The memory budget and the other limits of a broker, on the simulated cluster. Each part of the budget is 1 MiB."""

import gc
from types import FunctionType, ModuleType

import pytest
import trio

from quorumlog import OutcomeUnknown, Rejected, Unavailable
from quorumlog.net.framing import encode_frame
from quorumlog.net.handshake import Refused
from quorumlog.protocol.limits import KIB, MIB
from quorumlog.protocol.replies import Code, Fetched, Span
from quorumlog.protocol.requests import Append, Call, Cancel, Fetch, GroupHeartbeat, Positions
from tests.scenarios.failures.support import CALM, others, record_elections, writing
from tests.simulation.cluster import simulated
from tests.simulation.network import Port, Weather, address_of
from tests.simulation.process import Process
from tests.simulation.raw import Raw

TIGHT = (("runtime.budget._PARTS", 2048),)
tight = simulated(raft=CALM, constants=TIGHT, weather=Weather(window_bytes=256 * KIB))


def limits_of(cluster, broker):
    return cluster[broker].node.limits


def problems_of(cluster, broker):
    return [problem.kind for problem in cluster[broker].node.problems.current()]


def buffered_bytes(cluster, broker):
    """Of every string of bytes that the broker can reach. It asks no counter of the broker's."""
    seen, unseen, total = set(), [cluster[broker].node], 0
    while unseen:
        if id(it := unseen.pop()) in seen or isinstance(it, type | ModuleType):
            continue
        seen.add(id(it))
        if isinstance(it, bytes | bytearray):
            total += len(it)
        elif isinstance(it, FunctionType):
            unseen += it.__closure__ or ()
        elif not type(it).__module__.startswith(("tests.", "trio", "anyio", "logging")):
            unseen += gc.get_referents(it)
    return total


async def require_empty_pools(cluster):
    def held():
        return [pool.name for n in cluster.brokers for pool in limits_of(cluster, n).budget.pools if pool.held_bytes]

    await cluster.until(lambda: not held())


async def stalled_reader(cluster, broker, requests):
    raw = await Raw.connect(cluster, broker, "stalled")
    raw.stream.peer.black_hole = True
    await raw.send(*requests)
    return raw


@pytest.mark.thorough
@simulated(raft=CALM, constants=TIGHT, priorities=(1, 0, 0))
async def test_memory_is_flat_with_a_stalled_reader_of_all_partitions_and_a_paused_follower(cluster):
    async with writing(cluster, partitions=4) as writer:
        assert await writer.settled() == 1
        elections, partitions = record_elections(cluster), [cluster.partition_id("t", n) for n in range(4)]
        reader, readings = await stalled_reader(cluster, 1, []), []
        with cluster[3].process.pausing():
            for position in range(30):
                await reader.send(*[Fetch(it, position, MIB, wait=True) for it in partitions])
                for number in range(4):
                    await writer.write(200 * KIB, partition=number)
                await reader.send(*[Fetch(it, position, MIB) for it in partitions])
                await trio.sleep(0.05)
                readings.append(buffered_bytes(cluster, 1))
        assert MIB < max(readings) < 4.5 * MIB  # the shares of one reader, one follower and the caches, and a batch
        assert elections == []
        reader.stream.peer.reset()
    await require_empty_pools(cluster)


@tight
async def test_writers_that_outrun_the_disks_wait_and_none_fails(cluster):
    async def write_through(broker, number):
        async with cluster.client(only=broker) as log, trio.open_nursery() as calls:
            for _ in range(2):
                calls.start_soon(lambda: writer.write(300 * KIB, partition=number, log=log))

    async with writing(cluster, partitions=3) as writer:
        await writer.settled()
        elections, most_bytes = record_elections(cluster), 0
        for machine in cluster.machines:
            machine.disk_latency_s = 0.1
        async with trio.open_nursery() as tasks:
            for n in range(18):  # each broker forwards to both others
                tasks.start_soon(write_through, n % 3 + 1, n // 3 % 3)
            while len(writer.acked) < 36:
                await trio.sleep(0.05)
                most_bytes = max(
                    most_bytes, *(limits_of(cluster, n).budget.requests.held_bytes for n in cluster.brokers)
                )
        assert all(limits_of(cluster, n).budget.requests.waits for n in cluster.brokers)
        assert most_bytes < 6 * MIB
        assert elections == []
    await require_empty_pools(cluster)


@simulated(raft=CALM, constants=TIGHT, priorities=(1, 0, 0))
async def test_follower_with_a_slow_disk_stops_reading_entries_and_stays_in_touch(cluster):
    async with writing(cluster, partitions=4) as writer:
        await writer.settled()
        elections, session = record_elections(cluster), cluster[3].node.mesh._links[1].session
        cluster[3].hangs_s = [15] * 4
        for n in range(16):
            await writer.write(400 * KIB, partition=n % 4)
        await trio.sleep(13)
        assert buffered_bytes(cluster, 3) < 4 * MIB
        assert "memory_budget" in problems_of(cluster, 3)
        assert (session.ended_because, elections) == (None, [])
    await cluster.until(lambda: "memory_budget" not in problems_of(cluster, 3))


@tight
async def test_readers_that_have_stalled_are_dropped_only_once_others_need_their_memory(cluster):
    async with writing(cluster) as writer:
        for _ in range(2):
            await writer.write(900 * KIB)
        leader = await writer.settled()
        budget, fetches = limits_of(cluster, leader).budget, [Fetch(writer.partition, 0, MIB)] * 10
        stalled = [await stalled_reader(cluster, leader, fetches)]
        await trio.sleep(10)
        assert budget.evictions == 0
        stalled += [await stalled_reader(cluster, leader, fetches) for _ in range(3)]
        await cluster.until(lambda: budget.answers.full)
        async with cluster.client(only=leader) as log:
            assert len([record async for record in log.read("t")]) == 2
        assert budget.evictions > 0


@tight
async def test_frames_that_are_half_sent_keep_writers_waiting_only_for_a_while(cluster):
    async with writing(cluster) as writer:
        leader = await writer.settled()
        stalled = [await Raw.connect(cluster, leader) for _ in range(5)]
        for raw in stalled:
            await raw.stream.send(raw.encode(Append(writer.partition, bytes(4 * MIB)))[:1000])
            await cluster.until(lambda: limits_of(cluster, leader).budget.requests.full)
        async with cluster.client(only=leader) as log:
            await writer.write(log=log)
        assert "stalled in the middle of a request" in (await stalled[0].reply()).message
    await require_empty_pools(cluster)


@simulated(raft=CALM, constants=TIGHT, brokers=1)
async def test_full_budget_refuses_by_name_and_lets_cancels_and_heartbeats_through(cluster):
    async with writing(cluster) as writer, cluster.client(timeout=3) as hasty:
        await writer.write()
        budget, raw = limits_of(cluster, 1).budget, await Raw.connect(cluster, 1)
        raw.last_id = 2**40
        await raw.send(Fetch(writer.partition, 1, KIB, wait=True))
        await cluster.until(lambda: budget.calls.held_bytes)
        standing_id, began_s = raw.last_id, cluster.now_s
        for pool in (budget.requests, budget.answers):
            pool.take(pool.limit_bytes)
        await raw.send(*[Append(writer.partition, bytes(size)) for size in (100, 100 * KIB) * 3])
        await raw.stream.send(encode_frame(Call(standing_id, Cancel())))
        await raw.send(Fetch(writer.partition, 0, KIB), Positions(writer.partition))
        answers = [await raw.answer() for _ in range(7)]
        assert cluster.now_s - began_s < 1.1
        assert [answer.id - standing_id for answer in answers] == [1, 2, 3, 4, 5, 6, 8]
        assert all(it.reply.code is Code.UNAVAILABLE and "memory_budget_mib" in it.reply.message for it in answers[:6])
        assert answers[6].reply == Span(0, 1)
        assert "answers to reads fill their 2 MiB" in (await raw.reply()).message
        assert budget.calls.held_bytes == 0
        with pytest.raises((Unavailable, OutcomeUnknown), match="appends under way fill their 2 MiB"):
            await writer.write(100 * KIB, log=hasty)

        budget.calls.take(budget.calls.limit_bytes)
        await raw.send(Positions(writer.partition), GroupHeartbeat("g", "m", 1))
        assert [(await raw.reply()).code for _ in range(2)] == [Code.UNAVAILABLE, Code.UNKNOWN_MEMBER]
        for pool in (budget.requests, budget.answers, budget.calls):
            pool.give(pool.limit_bytes)
        await raw.send(Fetch(writer.partition, 0, KIB))
        assert isinstance(await raw.reply(), Fetched)


@tight
async def test_clients_past_the_limit_are_refused_by_name_and_brokers_still_get_in(cluster):
    async with writing(cluster, only=2) as writer:
        assert await writer.settled() == 1
        admission = limits_of(cluster, 1).admission
        for broker in others(cluster, 1):
            cluster[broker].kill()
        await cluster.until(lambda: not admission.connections)
        crowd = [await Raw.connect(cluster, 1) for _ in range(admission.max_connections)]
        with pytest.raises(Refused, match=r"limit of 64 connections.*max_connections"):
            await Raw.connect(cluster, 1)
        assert "connection_limit" in problems_of(cluster, 1)
        port = Port(cluster.network, "silent", Process())
        silent = [await port.connect(address_of(1)) for _ in range(200)]
        assert await silent[0].receive(1) == b""
        await cluster.start()
        assert await writer.settled() == 1
        await writer.write()  # which broker 2 forwards
        assert admission.connections > admission.max_connections
        for raw in crowd:
            raw.stream.close()
        await cluster.until(lambda: "connection_limit" not in problems_of(cluster, 1))
        assert b"no hello came within 10 s" in await silent[-1].receive(KIB)


@simulated(raft=CALM, constants=(("broker.catalog.capacity.MAX_BROKER_PARTITIONS", 3),))
async def test_broker_takes_no_more_than_its_limit_of_partitions(cluster):
    async with cluster.client() as log:
        await log.create_topic("a", partitions=2)
        with pytest.raises(Rejected, match="holds 2 partitions, and 2 more would pass its limit of 3"):
            await log.create_topic("b", partitions=2)
        await log.create_topic("b", partitions=3, replicas=1)
        await log.delete_topic("a")
        await log.create_topic("c", partitions=2)


@simulated(
    raft=CALM, brokers=1, constants=[(f"broker.groups.{name}.MAX_GROUPS", 2) for name in ("state", "coordinator")]
)
async def test_cluster_keeps_no_more_than_its_limit_of_groups(cluster):
    async def consume(group):
        async with log.consumer("t", group=group, follow=False) as consumer:
            return [record.value async for record in consumer]

    async with cluster.client() as log:
        await log.create_topic("t")
        await log.append("t", b"x")
        await log.reset_group("a", "t", to="earliest")
        assert await consume("b") == [b"x"]
        with pytest.raises(Rejected, match="up to 2 groups"):
            await consume("c")
        with pytest.raises(Rejected, match="up to 2 groups"):
            await log.reset_group("c", "t", to="earliest")
        assert await consume("a") == [b"x"]
        await log.delete_group("a")
        assert await consume("c") == [b"x"]
