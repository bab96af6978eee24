"""What each of Kafka's producers makes of a validator's verdicts."""

import asyncio
import subprocess

import pytest

from quorumlog.protocol.partitioner import partition_for_key
from tests.processes.support import MAX_WAIT_S, validated_cluster, values

from .programs import output_of

pytestmark = pytest.mark.thorough

SENT = b"a", b"error", b"b"


@pytest.fixture(scope="module")
def cluster():
    with validated_cluster(1, kafka=True) as started:
        yield started


def test_idempotent_producer_of_librdkafka_hears_each_verdict_and_goes_on(cluster, client, topic):
    from confluent_kafka import Producer

    def delivered(error, record):
        outcomes.append(error.name() if error else record.offset())

    outcomes = []
    settings = {"bootstrap.servers": cluster.kafka_address, "enable.idempotence": True, "on_delivery": delivered}
    with Producer(settings) as producer:
        for value in (b"error first", b"a", b"error", b"skip", b"b"):
            producer.produce(topic, value)
            producer.flush(MAX_WAIT_S)
    assert outcomes == ["INVALID_RECORD", 0, "INVALID_RECORD", None, 1]
    assert values(client, topic) == [b"a", b"b"]


def acknowledged_to_kafka_python(servers, topic, idempotent):
    from kafka import KafkaProducer
    from kafka.errors import KafkaError

    with KafkaProducer(bootstrap_servers=servers, enable_idempotence=idempotent) as producer:
        for value in SENT:
            try:
                producer.send(topic, value).get(MAX_WAIT_S)
            except KafkaError:
                continue
            yield value


def acknowledged_to_aiokafka(servers, topic, idempotent):
    from aiokafka import AIOKafkaProducer
    from aiokafka.errors import KafkaError

    async def is_acknowledged(producer, value):
        try:
            await producer.send_and_wait(topic, value)
        except KafkaError:
            return False
        return True

    async def send_all():
        async with AIOKafkaProducer(bootstrap_servers=servers, enable_idempotence=idempotent) as producer:
            return [value for value in SENT if await is_acknowledged(producer, value)]

    return asyncio.run(send_all())


@pytest.mark.parametrize(
    ("acknowledged", "idempotent", "written"),
    [
        (acknowledged_to_aiokafka, False, [b"a", b"b"]),
        (acknowledged_to_aiokafka, True, [b"a", b"b"]),
        (acknowledged_to_kafka_python, False, [b"a", b"b"]),
        (acknowledged_to_kafka_python, True, [b"a"]),  # it sends nothing more, whatever the broker
    ],
)
def test_python_producer_goes_on_after_a_rejection(cluster, client, topic, acknowledged, idempotent, written):
    assert list(acknowledged(cluster.kafka_address, topic, idempotent)) == values(client, topic) == written


def offsets_of_librdkafka(servers, topic, sent, **more):
    """For each value, its offset or the name of its error."""
    from confluent_kafka import Producer

    def delivered(error, record):
        offsets[record.value()] = error.name() if error else record.offset()

    offsets = {}
    settings = {"bootstrap.servers": servers, "enable.idempotence": True, "linger.ms": 100, "on_delivery": delivered}
    with Producer(settings | more) as producer:
        for value in sent:
            producer.produce(topic, value)
        assert producer.flush(MAX_WAIT_S) == 0
    return [offsets[value] for value in sent]


def offsets_of_kafka_python(servers, topic, sent):
    from kafka import KafkaProducer

    with KafkaProducer(bootstrap_servers=servers, linger_ms=100) as producer:
        return [future.get(MAX_WAIT_S).offset for future in [producer.send(topic, value) for value in sent]]


def offsets_of_aiokafka(servers, topic, sent):
    from aiokafka import AIOKafkaProducer

    async def send_all():
        async with AIOKafkaProducer(bootstrap_servers=servers, enable_idempotence=True, linger_ms=100) as producer:
            return [(await future).offset for future in [await producer.send(topic, value) for value in sent]]

    return asyncio.run(send_all())


@pytest.mark.parametrize("offsets_of", [offsets_of_librdkafka, offsets_of_kafka_python, offsets_of_aiokafka])
def test_skipped_record_takes_no_other_with_it_and_no_offset_is_wrong(cluster, client, topic, offsets_of):
    good = [b"line %d" % n for n in range(1000)]
    sent = [*good[:300], b"skip", *good[300:]]
    offsets = offsets_of(cluster.kafka_address, topic, sent)
    assert values(client, topic) == good
    assert all(at is None or at < 0 or good[at] == value for value, at in zip(sent, offsets, strict=True))


def test_rejections_among_batches_in_flight_lose_and_double_nothing_that_is_acknowledged(cluster, client, topic):
    sent = [b"%s %d" % (b"error" if n % 170 == 99 else b"line", n) for n in range(1000)]
    offsets = offsets_of_librdkafka(cluster.kafka_address, topic, sent, **{"batch.num.messages": 10})
    stored = values(client, topic)
    assert offsets.count("INVALID_RECORD") == 1000 - len(stored) <= 60
    assert dict(enumerate(stored)) == {at: it for it, at in zip(sent, offsets, strict=True) if at != "INVALID_RECORD"}


def test_kcat_is_refused_keys_of_an_indexed_topic_until_it_takes_the_cure(cluster, client):
    client.create_topic("carts", partitions=4, index_keys=True)
    command = ["kcat", "-b", cluster.kafka_address, "-P", "-t", "carts", "-K", ":"]
    text = "".join(f"cart-{n}:added\n" for n in range(100))
    refused = subprocess.run(command, input=text, capture_output=True, text=True, timeout=MAX_WAIT_S)
    assert refused.returncode != 0
    assert all(it.partition == partition_for_key(it.key, 4) for it in client.read("carts"))
    output_of([*command, "-X", "partitioner=murmur2_random"], text)
    assert all(list(client.read("carts", key=f"cart-{n}")) for n in range(100))
