"""`Client` and `AsyncClient` against real brokers."""

import asyncio
import errno
from concurrent.futures import ThreadPoolExecutor
from random import Random

import anyio
import pytest
import trio
from msgspec.structs import replace

from quorumlog import Ack, AsyncClient, Event, PositionRange, TopicNotFound
from quorumlog.client.dependencies import REAL_DEPENDENCIES
from quorumlog.client.internal import embedded_client
from quorumlog.protocol.limits import MAX_RECORD_BYTES

from .support import MAX_WAIT_S, connect, new_name, values, wait_until_settled


@pytest.mark.parametrize("run_loop", [lambda main: asyncio.run(main()), trio.run], ids=["asyncio", "trio"])
def test_async_client_appends_produces_reads_and_follows(cluster, run_loop):
    async def main():
        async with AsyncClient(cluster.address, timeout=MAX_WAIT_S) as log:
            topic = (await log.create_topic(new_name(), partitions=2)).name
            assert await log.append(topic, "a", partition=1) == Ack(1, 0, 1)
            assert await log.append_batch(topic, ["b", Event("c")], partition=1) == Ack(1, 1, 2)
            async with log.producer(topic) as producer:
                for number in range(3000):
                    await producer.send(b"%d" % number, partition=0)
            assert await log.positions(topic) == [PositionRange(0, 0, 3000), PositionRange(1, 0, 3)]
            assert [int(record.value) async for record in log.read(topic, partition=0)] == list(range(3000))
            async with log.read(topic, start="latest", follow=True) as reader:
                await log.append(topic, "d", partition=1)
                assert (await anext(reader)).value == b"d"
            await log.delete_topic(topic)
            with pytest.raises(TopicNotFound):
                await log.append(topic, "e")

    run_loop(main)


def test_each_of_many_threads_is_told_its_own_position(client, topic):
    with ThreadPoolExecutor(16) as threads:
        acks = list(threads.map(lambda number: client.append(topic, b"%d" % number), range(400)))
    assert {record.position: int(record.value) for record in client.read(topic)} == {
        ack.position: number for number, ack in enumerate(acks)
    }
    assert sorted(ack.position for ack in acks) == list(range(400))


def test_records_of_the_largest_size_come_back(client, topic):
    largest = [Random(seed).randbytes(MAX_RECORD_BYTES) for seed in range(3)]
    with client.producer(topic) as producer:
        for value in largest:
            producer.send(value)
    assert values(client, topic) == largest


@pytest.mark.parametrize("consistency", ["linearizable", "lease"])
def test_read_through_any_broker_has_all_that_was_acknowledged(cluster, client, topic, consistency):
    for broker_id in cluster.ids:
        with connect(cluster.address_of(broker_id)) as other:
            for _ in range(10):
                ack = client.append(topic, "x")
                assert [it.position for it in other.read(topic, last=1, consistency=consistency)] == [ack.position]


def test_client_that_can_reach_one_broker_uses_every_partition(cluster, client):
    topic = client.create_topic(new_name(), partitions=3).name
    lone = client.create_topic(new_name(), partitions=3, replicas=1).name  # the broker holds no copy of two of these
    for name in (topic, lone):
        assert {it.leader for it in wait_until_settled(client, name)} == {1, 2, 3}

    async def through_firewall(address):
        if str(address) != cluster.address_of(2):
            raise OSError(errno.EHOSTUNREACH, "No route to host")
        return await REAL_DEPENDENCIES.connect(address)

    async def main(name):
        dependencies = replace(REAL_DEPENDENCIES, connect=through_firewall)
        async with (
            embedded_client(cluster.address_of(2), MAX_WAIT_S, dependencies) as log,
            log.read(name, follow=True, limit=9000) as following,
        ):
            async with log.producer(name) as producer:
                for number in range(9000):
                    await producer.send(b"%d" % number, partition=number % 3)
            for reader in (following, log.read(name)):
                records = [record async for record in reader]
                for partition in range(3):
                    found = [int(record.value) for record in records if record.partition == partition]
                    assert found == list(range(partition, 9000, 3))

    anyio.run(main, topic)
    anyio.run(main, lone)
