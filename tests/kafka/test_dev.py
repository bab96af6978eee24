"""Kafka's producers on `quorumlog dev`, which makes topics on first use."""

import asyncio
import re

import pytest

from quorumlog.broker.local_cluster import free_ports
from tests.cluster.support import PATIENCE_S, connect, started, values

from .programs import output_of

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def dev():
    """The address for Kafka's clients that it prints, and a native client."""
    port, http_port, kafka_port = free_ports(3)
    flags = "--brokers", 1, "--port", port, "--http-port", http_port, "--kafka-port", kafka_port
    with started("dev", "--scratch", *flags) as process:
        found = next(filter(None, (re.search(r"bootstrap.servers=(\S+)", line.decode()) for line in process.stdout)))
        with connect(f"127.0.0.1:{port}") as client:
            yield found[1], client
        process.terminate()
        assert process.wait() == 0


def test_each_client_makes_a_topic_on_first_use(dev):
    from aiokafka import AIOKafkaProducer
    from confluent_kafka import Producer
    from kafka import KafkaProducer

    async def by_aiokafka():
        async with AIOKafkaProducer(bootstrap_servers=servers) as producer:
            await producer.send_and_wait("aiokafka", b"a")

    servers, client = dev
    output_of(["kcat", "-b", servers, "-P", "-t", "kcat"], "a\n")
    with Producer({"bootstrap.servers": servers}) as producer:
        producer.produce("confluent", b"a")
    with KafkaProducer(bootstrap_servers=servers) as producer:
        producer.send("kafka-python", b"a").get(PATIENCE_S)
    asyncio.run(by_aiokafka())
    assert [values(client, topic) for topic in ("kcat", "confluent", "kafka-python", "aiokafka")] == [[b"a"]] * 4
