"""Kafka's clients on `quorumlog dev`, which makes topics on first use."""

import asyncio
import re

import pytest

from quorumlog.tools.local_cluster import free_ports
from tests.processes.support import MAX_WAIT_S, connect, started, values, wait_until

from .programs import output_of
from .raw import Raw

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


@pytest.mark.parametrize("deleted", [False, True])
def test_each_client_makes_a_topic_on_first_use(dev, deleted):
    from aiokafka import AIOKafkaProducer
    from confluent_kafka import Producer
    from kafka import KafkaProducer

    async def by_aiokafka():
        async with AIOKafkaProducer(bootstrap_servers=servers) as producer:
            await producer.send_and_wait("aiokafka", b"a")

    servers, client = dev
    for topic in ("kcat", "confluent", "kafka-python", "aiokafka") if deleted else ():
        client.create_topic(topic, exist_ok=True)
        client.delete_topic(topic)
    output_of(["kcat", "-b", servers, "-P", "-t", "kcat"], "a\n")
    with Producer({"bootstrap.servers": servers}) as producer:
        producer.produce("confluent", b"a")
    with KafkaProducer(bootstrap_servers=servers) as producer:
        producer.send("kafka-python", b"a").get(MAX_WAIT_S)
    asyncio.run(by_aiokafka())
    assert [values(client, topic) for topic in ("kcat", "confluent", "kafka-python", "aiokafka")] == [[b"a"]] * 4


def test_metadata_and_fetch_of_a_consumer_do_not_bring_back_a_deleted_topic(dev):
    def described(**fields):
        return raw.call("Metadata", 8, topics=[{"name": "gone"}], **fields).topics[0]

    servers, client = dev
    with Raw(servers) as raw:
        assert described(allow_auto_topic_creation=True).error_code == 0
        client.delete_topic("gone")
        described(allow_auto_topic_creation=True)
        assert described(allow_auto_topic_creation=False).error_code == 3
        assert raw.fetch("gone", 0).error_code == raw.offset("gone", -1).error_code == 3
    assert "gone" not in [topic.name for topic in client.topics()]


def test_consumer_waits_for_its_deleted_topic_without_making_it(dev):
    from kafka import KafkaConsumer

    def polled():
        return [record.value for records in consumer.poll(200).values() for record in records]

    servers, client = dev
    client.create_topic("watched", partitions=2)
    client.append_batch("watched", ["old", "old"], partition=0)
    options = {"bootstrap_servers": servers, "auto_offset_reset": "earliest", "metadata_max_age_ms": 100}
    with KafkaConsumer("watched", **options) as consumer:
        wait_until(polled)
        client.delete_topic("watched")
        wait_until(lambda: not polled() and len(consumer.assignment()) < 2)  # so it has asked for the topic again
        assert "watched" not in [topic.name for topic in client.topics()]
        client.append("watched", "new")
        assert wait_until(polled) == [b"new"]
