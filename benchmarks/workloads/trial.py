"""One workload's turn on one system, and the steps that workloads share."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from benchmarks.errors import VerificationError
from benchmarks.meter import Meter
from benchmarks.records import InOrder, Records
from benchmarks.scale import Scale
from benchmarks.systems.base import Cluster, KeyedCluster, KeyedTopic, Topic, Use
from benchmarks.systems.quorumlog import QuorumlogCluster


@dataclass(frozen=True)
class Trial:
    cluster: Cluster
    fsync: bool
    scale: Scale
    topic_name: str = field(default_factory=lambda: f"bench-{secrets.token_hex(4)}")

    @property
    def quorumlog(self) -> QuorumlogCluster:
        assert isinstance(self.cluster, QuorumlogCluster)
        return self.cluster

    async def create_topic(self) -> Topic:
        return await self.cluster.create_topic(self.topic_name, fsync=self.fsync)

    async def create_keyed_topic(self, partitions: int) -> KeyedTopic:
        cluster = cast(KeyedCluster, self.cluster)
        return await cluster.create_topic(self.topic_name, fsync=self.fsync, partitions=partitions)

    def meter(self) -> Meter:
        return Meter(self.cluster.pids())


async def check_length(topic: Topic, count: int) -> None:
    """A reader stops at `count`, so only this finds a surplus."""
    if (length := await topic.length()) != count:
        raise VerificationError(f"{count} records were acknowledged and the log holds {length}")


async def verify(topic: Topic, records: Records, count: int) -> None:
    await check_length(topic, count)
    check = InOrder(records, count)
    async with topic.reader(Use.BULK) as reader:
        await reader.read(count, check.take)
    check.finish()


def percentile_ms(durations_s: Sequence[float], percent: int) -> float:
    """By nearest rank, so that the figure is one that was measured."""
    return sorted(durations_s)[math.ceil(len(durations_s) * percent / 100) - 1] * 1000
