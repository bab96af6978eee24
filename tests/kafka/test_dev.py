"""Kafka's producers on `quorumlog dev`, which makes topics on first use, here with a validator."""

import asyncio
import os
import re
from pathlib import Path

import pytest

from quorumlog.broker.local_cluster import free_ports
from tests.cluster import validators
from tests.cluster.support import PATIENCE_S, connect, started, values

from .programs import output_of

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def dev():
    """The address for Kafka's clients that it prints, and a native client."""
    port, http_port, kafka_port = free_ports(3)
    flags = "--brokers", 1, "--port", port, "--http-port", http_port, "--kafka-port", kafka_port
    environment = os.environ | {"QUORUMLOG_VALIDATOR": "validators:by_first_word"}
    with started("dev", *flags, env=environment, cwd=Path(validators.__file__).parent) as process:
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


def test_idempotent_producer_hears_each_verdict_and_goes_on(dev):
    from confluent_kafka import Producer

    def delivered(error, record):
        outcomes.append(error.name() if error else record.offset())

    (servers, client), outcomes = dev, []
    with Producer({"bootstrap.servers": servers, "enable.idempotence": True, "on_delivery": delivered}) as producer:
        for value in (b"error first", b"a", b"error", b"skip", b"b"):
            producer.produce("checked", value)
            producer.flush(PATIENCE_S)
    assert outcomes == ["INVALID_RECORD", 0, "INVALID_RECORD", None, 1]
    assert values(client, "checked") == [b"a", b"b"]
