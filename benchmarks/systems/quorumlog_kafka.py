"""Quorumlog through its Kafka listener, driven by the very clients and settings that drive Kafka."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from . import quorumlog
from .kafka_client import KafkaTopic


@dataclass
class KafkaListeners:
    cluster: quorumlog.QuorumlogCluster
    jars: Path

    def versions(self) -> dict[str, str]:
        return self.cluster.versions()

    def pids(self) -> list[int]:
        return self.cluster.pids()

    def kill(self, broker_id: int) -> None:
        self.cluster.kill(broker_id)

    async def create_topic(self, name: str, *, fsync: bool) -> KafkaTopic:
        await self.cluster.create_topic(name)
        return KafkaTopic(self.cluster.brokers.kafka_address, name, self.jars)


@asynccontextmanager
async def start(directory: Path, jars: Path) -> AsyncIterator[KafkaListeners]:
    async with quorumlog.start(directory, kafka=True) as cluster:
        yield KafkaListeners(cluster, jars)
