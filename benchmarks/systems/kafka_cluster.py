"""Kafka brokers, each also a KRaft controller."""

import base64
import json
import subprocess
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path

from confluent_kafka import KafkaException, libversion
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from benchmarks.processes import Children
from quorumlog.tools.local_cluster import free_ports

from .base import HOST, PATIENCE_S, wait_until
from .kafka_client import MAX_BATCH_BYTES, KafkaTopic, client_settings
from .servers import BROKER_IDS, Servers

# The heap and collector that Kafka's own start script asks for.
_JVM = ["-Xms1G", "-Xmx1G", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20", "-XX:InitiatingHeapOccupancyPercent=35"]
_JVM += ["-XX:+ExplicitGCInvokesConcurrent", "-XX:MaxInlineLevel=15"]
# A killed JVM must leave nothing outside its directory.
_JVM += ["-XX:-UsePerfData", "-Djava.io.tmpdir=.", "-Djava.net.preferIPv4Stack=true"]
_JVM += ["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]

_SETTINGS = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "auto.create.topics.enable": "false",
    "min.insync.replicas": 2,
    "message.max.bytes": MAX_BATCH_BYTES,
    "replica.fetch.max.bytes": MAX_BATCH_BYTES,
    # The default of 100 KiB would turn off the kernel's own sizing, which suits large batches better.
    "socket.send.buffer.bytes": -1,
    "socket.receive.buffer.bytes": -1,
    "replica.socket.receive.buffer.bytes": -1,
    # These keep housekeeping out of the measurements, and free the disk as soon as a topic is deleted.
    "offsets.topic.num.partitions": 1,
    "log.segment.delete.delay.ms": 100,
    "log.initial.task.delay.ms": 100,
}


class KafkaCluster(Servers):
    def __init__(
        self, children: Children, directory: Path, jars: Path, ids: Sequence[int], overrides: Mapping[str, object]
    ) -> None:
        super().__init__(children, directory)
        self._jars = jars
        self._ids = ids
        ports = free_ports(2 * len(ids))
        listen = {n: f"{HOST}:{ports.pop()}" for n in ids}
        control = {n: f"{HOST}:{ports.pop()}" for n in ids}
        self.servers = ",".join(listen.values())
        java = ["java", *_JVM, "-cp", f"{jars}/*"]
        # Hex first, because an id that began with a dash would be taken for a flag.
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().hex[:16].encode()).decode().rstrip("=")
        for n in ids:
            settings = {
                **_SETTINGS,
                **overrides,
                "node.id": n,
                "log.dirs": f"broker-{n}",
                "listeners": f"PLAINTEXT://{listen[n]},CONTROLLER://{control[n]}",
                "controller.quorum.voters": ",".join(f"{voter}@{address}" for voter, address in control.items()),
            }
            lines = [f"{name}={value}\n" for name, value in settings.items()]
            (directory / f"broker-{n}.properties").write_text("".join(lines))
            self.spawn(
                n, [*java, "kafka.tools.StorageTool", "format", "-t", cluster_id, "-c", f"broker-{n}.properties"]
            )
        self.wait_for_success()
        for n in ids:
            self.spawn(n, [*java, "kafka.Kafka", f"broker-{n}.properties"])

    def versions(self) -> dict[str, str]:
        [jar] = self._jars.glob("kafka_2.13-*.jar")
        return {
            "kafka": jar.stem.removeprefix("kafka_2.13-"),
            "java": subprocess.check_output(["java", "--version"], text=True).splitlines()[0],
            "confluent-kafka": version("confluent-kafka"),
            "librdkafka": libversion()[0],
        }

    async def wait_for_brokers(self) -> None:
        async def all_joined() -> bool:
            self.check_running()
            try:
                return len(admin.list_topics(timeout=1).brokers) == len(self._ids)
            except KafkaException:
                return False

        admin = AdminClient(client_settings(self.servers))
        await wait_until("the Kafka brokers", all_joined)

    async def create_topic(self, name: str, *, fsync: bool, partitions: int = 1) -> KafkaTopic:
        # The active controller does not lead a lone partition, which is Kafka's best case when the leader is killed.
        state = json.loads((self._directory / "broker-1" / "__cluster_metadata-0" / "quorum-state").read_text())
        replicas = sorted(self._ids, key=lambda n: n == state["leaderId"])
        turns = (partition % len(replicas) for partition in range(partitions))
        placement = [replicas[turn:] + replicas[:turn] for turn in turns]
        settings = {"flush.messages": "1"} if fsync else {}
        wanted = NewTopic(name, partitions, replica_assignment=placement, config=settings)
        admin = AdminClient(client_settings(self.servers))
        admin.create_topics([wanted])[name].result(PATIENCE_S)
        topic = KafkaTopic(self.servers, name, self._jars, partitions)

        async def served() -> bool:
            try:
                return await topic.length() == 0
            except KafkaException:
                return False

        await wait_until(f"a leader of {name}", served)
        return topic


@asynccontextmanager
async def start(
    directory: Path, jars: Path, ids: Sequence[int] = BROKER_IDS, overrides: Mapping[str, object] | None = None
) -> AsyncIterator[KafkaCluster]:
    with Children() as children:
        cluster = KafkaCluster(children, directory, jars, ids, overrides or {})
        await cluster.wait_for_brokers()
        yield cluster
