"""The fake cluster in virtual time, with the real coordinator behind it."""

import functools
import inspect
import itertools
from contextlib import asynccontextmanager
from random import Random

import trio
import trio.testing

from quorumlog.client.dependencies import NS_PER_MS, ClientDependencies
from quorumlog.client.internal import embedded_client
from quorumlog.protocol.requests import Cancel, GroupRequest, ListGroups
from tests.broker.groups.rig import Rig
from tests.client.virtual import EPOCH_MS, VirtualCluster


class GroupCluster(VirtualCluster):
    """Its topic `t` has four partitions. A client reaches only the broker that it is given, so `kill` cuts it off."""

    def __init__(self):
        super().__init__()
        self.rig = Rig()
        self.create("t", 4)
        self.addresses = {}
        self._seeds = itertools.count()
        self._abandons = {}

    def client(self, broker=1, timeout=30):
        dependencies = ClientDependencies(self._connect, Random(next(self._seeds)), lambda: EPOCH_MS * NS_PER_MS)
        return embedded_client(f"broker{broker}:7460", timeout, dependencies)

    @asynccontextmanager
    async def consumer(self, topic="t", broker=1, timeout=30, **options):
        async with self.client(broker, timeout) as log, log.consumer(topic, group="g", **options) as consumer:
            yield consumer

    async def fill(self, count, topic="t"):
        """Append that many records to each partition."""
        async with self.client() as log:
            for partition in range(self.topics[topic].partitions):
                await log.append_batch(topic, [b"x"] * count, partition=partition)

    def saved(self):
        positions = self.rig.store.state.group("g").positions
        return {partition.number: it.position for partition, it in positions.items()}

    def shares(self):
        """Of the last generation in the log, the oldest member's first."""
        members = self.rig.store.state.group("g").generation.members
        return [[partition.number for partition in member.share.partitions] for member in members]

    def carry_out(self, asked):
        if isinstance(asked.request, GroupRequest | ListGroups):
            self._abandons[asked.session, asked.id] = self.rig.handle(asked.request, asked.reply)
            return None
        if isinstance(asked.request, Cancel) and (abandon := self._abandons.pop((asked.session, asked.id), None)):
            abandon()
        return super().carry_out(asked)

    def disconnect(self, broker=None):
        super().disconnect(broker)
        for session, call_id in list(self._abandons):
            if session not in self.sessions and (abandon := self._abandons.pop((session, call_id))):
                abandon()


def virtual(test):
    """Run an async test in virtual time. It gets a cluster, whose `tasks` end with the test."""

    async def main(parameters):
        cluster = GroupCluster()
        with trio.fail_after(10_000):
            async with trio.open_nursery() as cluster.tasks:
                cluster.tasks.start_soon(cluster.rig.clock.run)
                await test(cluster, **parameters)
                cluster.tasks.cancel_scope.cancel()

    @functools.wraps(test)
    def run(**parameters):
        trio.run(main, parameters, clock=trio.testing.MockClock(autojump_threshold=0))

    run.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
    return run


def places(records):
    return [(record.partition, record.position) for record in records]


def everything(count, partitions=4):
    return list(itertools.product(range(partitions), range(count)))


async def drain(cluster, **options):
    async with cluster.consumer(follow=False, **options) as consumer:
        return places([record async for record in consumer])


async def until(condition):
    while not condition():
        await trio.sleep(0.05)


class Worker:
    """A consumer in a task of its own, which adds to `handled` and takes `pace_s` over each record."""

    def __init__(self, cluster, handled=None, pace_s=0.0, **options):
        self.handled = [] if handled is None else handled
        self.scope = trio.CancelScope()
        self.ended = False
        cluster.tasks.start_soon(self._run, cluster, pace_s, options)

    async def _run(self, cluster, pace_s, options):
        with self.scope:
            async with cluster.consumer(**options) as self.consumer:
                async for record in self.consumer:
                    await trio.sleep(pace_s)
                    self.handled.append((record.partition, record.position))
        self.ended = True
