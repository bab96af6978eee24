"""What each of Kafka's producers makes of a validator's verdicts."""

import asyncio

import pytest

from tests.cluster.support import PATIENCE_S, validated_cluster, values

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
            producer.flush(PATIENCE_S)
    assert outcomes == ["INVALID_RECORD", 0, "INVALID_RECORD", None, 1]
    assert values(client, topic) == [b"a", b"b"]


def acknowledged_to_kafka_python(servers, topic, idempotent):
    from kafka import KafkaProducer
    from kafka.errors import KafkaError

    with KafkaProducer(bootstrap_servers=servers, enable_idempotence=idempotent) as producer:
        for value in SENT:
            try:
                producer.send(topic, value).get(PATIENCE_S)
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


@pytest.mark.parametrize("acknowledged", [acknowledged_to_kafka_python, acknowledged_to_aiokafka])
@pytest.mark.parametrize(("idempotent", "written"), [(False, [b"a", b"b"]), (True, [b"a"])])
def test_python_producer_outlives_a_rejection_unless_idempotent(
    cluster, client, topic, acknowledged, idempotent, written
):
    assert list(acknowledged(cluster.kafka_address, topic, idempotent)) == values(client, topic) == written
