"""The systems that can be measured."""

import sys
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers import Peers

from . import floor, quorumlog, stripped
from .base import Cluster


@dataclass(frozen=True)
class System:
    name: str
    label: str
    product: str
    fsync: bool

    @property
    def cluster(self) -> str:
        """Kafka's two share a cluster, and so a warm-up: `flush.messages` is a topic's setting."""
        return self.product if self.product == "kafka" else self.name

    def missing(self, peers: Peers) -> str | None:
        match self.product:
            case "nats":
                return peers.nats_missing()
            case "kafka" | "quorumlog-kafka":
                return peers.kafka_missing()
            case "stripped" if sys.platform != "linux":
                return "it needs Linux"
        return None

    def start(self, directory: Path, peers: Peers) -> AbstractAsyncContextManager[Cluster]:
        # A peer's module is imported late, because its client may not be installed.
        match self.product:
            case "nats":
                from . import nats_cluster

                return nats_cluster.start(directory, peers.nats_server, fsync=self.fsync)
            case "kafka":
                from . import kafka_cluster

                return kafka_cluster.start(directory, peers.kafka_jars)
            case "quorumlog-kafka":
                from . import quorumlog_kafka

                return quorumlog_kafka.start(directory, peers.kafka_jars)
            case "stripped":
                return stripped.start(directory)
            case "floor":
                return floor.start(directory)
        return quorumlog.start(directory)


SYSTEMS = {
    system.name: system
    for system in (
        System("quorumlog", "Quorumlog", "quorumlog", fsync=True),
        System("quorumlog-kafka", "Quorumlog, Kafka's client", "quorumlog-kafka", fsync=True),
        System("nats", "NATS", "nats", fsync=False),
        System("nats-fsync", "NATS, fsync", "nats", fsync=True),
        System("kafka", "Kafka", "kafka", fsync=False),
        System("kafka-fsync", "Kafka, fsync", "kafka", fsync=True),
        System("stripped", "Stripped log", "stripped", fsync=True),
        System("floor", "Floor", "floor", fsync=True),
    )
}
