"""Four clients, with default settings, against three brokers: produce, group consume, commit, seek, administer."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest

from quorumlog import Event
from tests.processes.support import MAX_WAIT_S, new_name, saved_positions, values, wait_until

from .programs import output_of

pytestmark = pytest.mark.thorough

VALUES = [b"value-%02d" % n for n in range(30)]
TIME_MS = 1_700_000_000_000
CODECS = ["gzip", "snappy", "lz4", "zstd"]


def check_committed(client, group, topic):
    assert saved_positions(client, group) == [it.end for it in client.positions(topic)] == [10, 10, 10]


def test_kcat(cluster, client):
    def kcat(line, text=""):
        return output_of(["kcat", "-b", cluster.kafka_address, *line.split()], text)

    topic = client.create_topic(new_name(), partitions=3).name
    listing = json.loads(kcat("-L -J"))
    assert [it["name"] for it in listing["brokers"]] == cluster.kafka_address.split(",")
    assert [len(it["isrs"]) for it in listing["topics"][0]["partitions"]] == [3, 3, 3]
    for number, codec in enumerate(("none", "gzip", "zstd")):
        kcat(f"-P -t {topic} -p {number} -z {codec}", "".join(f"{it.decode()}\n" for it in VALUES[number::3]))
    assert sorted(values(client, topic)) == VALUES
    assert sorted(kcat(f"-G kcat -o beginning -e {topic}").encode().split()) == VALUES
    check_committed(client, "kcat", topic)
    client.append(topic, "late", partition=0)
    assert kcat(f"-G kcat -e {topic}").split() == ["late"]
    assert kcat(f"-C -t {topic} -p 1 -o 8 -e").encode().split() == VALUES[1::3][8:]
    assert kcat(f"-Q -t {topic}:2:1").split()[-1] == "0"


def test_confluent_kafka(cluster, client):
    from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, KafkaException, Producer, TopicPartition
    from confluent_kafka.admin import AdminClient, ConfigResource, NewPartitions, NewTopic

    settings, topic, group = {"bootstrap.servers": cluster.kafka_address}, new_name(), "confluent"
    admin = AdminClient(settings)
    admin.create_topics([NewTopic(topic, 2, 3, config={"retention.ms": "86400000"})])[topic].result()
    admin.create_partitions([NewPartitions(topic, 3)])[topic].result()
    [described] = admin.describe_configs([ConfigResource("topic", topic)]).values()
    assert described.result()["retention.ms"].value == "86400000"
    with pytest.raises(KafkaException, match=r"INVALID_CONFIG.*does not compact"):
        admin.create_topics([NewTopic("compacted", config={"cleanup.policy": "compact"})])["compacted"].result()
    with pytest.raises(KafkaException, match="no transactions"):
        Producer(settings | {"transactional.id": "t"}).init_transactions(MAX_WAIT_S)

    producer = Producer(settings)
    for n, value in enumerate(VALUES):
        producer.produce(topic, value, partition=n % 3, timestamp=TIME_MS + n)
    assert producer.flush(MAX_WAIT_S) == 0
    with Consumer(settings | {"group.id": group, "auto.offset.reset": "earliest"}) as consumer:
        consumer.subscribe([topic])
        assert sorted(it.value() for it in consumer.consume(30, MAX_WAIT_S)) == VALUES
        consumer.commit(asynchronous=False)
        check_committed(client, group, topic)
        [member] = admin.describe_consumer_groups([group])[group].result().members
        assert len(member.assignment.topic_partitions) == 3
        [found] = consumer.offsets_for_times([TopicPartition(topic, 1, TIME_MS + 5)])
        consumer.seek(found)
        assert consumer.poll(MAX_WAIT_S).value() == VALUES[7]
    assert [it.group_id for it in admin.list_consumer_groups().result().valid].count(group) == 1
    wanted = ConsumerGroupTopicPartitions(group, [TopicPartition(topic, n, 4) for n in range(3)])
    admin.alter_consumer_group_offsets([wanted])[group].result()
    assert saved_positions(client, group) == [4, 4, 4]
    admin.delete_consumer_groups([group])[group].result()
    admin.delete_topics([topic])[topic].result()
    assert client.topics() == [] and group not in [it.name for it in client.groups()]


def test_kafka_python(cluster, client):
    from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition

    settings, topic, group = {"bootstrap_servers": cluster.kafka_address.split(",")}, new_name(), "kafka-python"
    with KafkaAdminClient(**settings) as admin:
        admin.create_topics({topic: {"num_partitions": 3, "replication_factor": 3}})
        assert admin.list_topics() == [topic]
        with KafkaProducer(**settings) as producer:
            sent = [producer.send(topic, v, partition=n % 3, timestamp_ms=TIME_MS + n) for n, v in enumerate(VALUES)]
            assert [it.get(MAX_WAIT_S).offset for it in sent] == [n // 3 for n in range(30)]
        with KafkaConsumer(topic, group_id=group, auto_offset_reset="earliest", **settings) as consumer:
            assert sorted(next(consumer).value for _ in VALUES) == VALUES
            consumer.commit()
            check_committed(client, group, topic)
            second = TopicPartition(topic, 1)
            found = consumer.offsets_for_times({second: TIME_MS + 5})[second]
            assert (found.offset, found.timestamp) == (2, TIME_MS + 7)
            consumer.seek(second, found.offset)
            assert next(consumer).value == VALUES[7]
        assert [it["group_id"] for it in admin.list_groups()].count(group) == 1
        admin.delete_groups([group])
        admin.delete_topics([topic])
    assert client.topics() == [] and group not in [it.name for it in client.groups()]


def test_aiokafka(cluster, client):
    from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
    from aiokafka.admin import AIOKafkaAdminClient, NewTopic

    settings, topic, group = {"bootstrap_servers": cluster.kafka_address.split(",")}, new_name(), "aiokafka"

    async def main():
        async with asyncio.timeout(MAX_WAIT_S), AsyncExitStack() as stack:
            admin = AIOKafkaAdminClient(**settings)
            stack.push_async_callback(admin.close)
            await admin.start()
            await admin.create_topics([NewTopic(topic, 3, 3)])
            async with AIOKafkaProducer(**settings) as producer:
                for n, value in enumerate(VALUES):
                    await producer.send(topic, value, partition=n % 3, timestamp_ms=TIME_MS + n)
            async with AIOKafkaConsumer(topic, group_id=group, auto_offset_reset="earliest", **settings) as consumer:
                assert sorted([(await consumer.getone()).value for _ in VALUES]) == VALUES
                await consumer.commit()
                check_committed(client, group, topic)
                assert {it.offset for it in (await admin.list_consumer_group_offsets(group)).values()} == {10}
                second = TopicPartition(topic, 1)
                consumer.seek(second, (await consumer.offsets_for_times({second: TIME_MS + 5}))[second].offset)
                assert (await consumer.getone()).value == VALUES[7]
            assert (group, "consumer") in await admin.list_consumer_groups()
            await admin.delete_topics([topic])

    asyncio.run(main())
    assert client.topics() == []


def test_each_protocol_reads_what_the_other_wrote(cluster, client, topic):
    from confluent_kafka import Consumer, Producer, TopicPartition

    settings = {"bootstrap.servers": cluster.kafka_address}
    events = [
        Event(b"v" * 100_000, b"k", [("a", b"1"), ("a", None), ("é", b"")], TIME_MS),
        Event(None, b"", [], 1),
        Event(b"", None, [], TIME_MS - 5),
    ]
    client.append_batch(topic, events)
    for more in [{"compression.type": codec, "enable.idempotence": True} for codec in CODECS] + [{"acks": 0}]:
        with Producer(settings | more) as producer:
            for it in events:
                producer.produce(topic, it.value, it.key, headers=it.headers, timestamp=it.timestamp)
    written = events * (len(CODECS) + 2)
    wait_until(lambda: client.positions(topic)[0].end == len(written))
    assert [Event(it.value, it.key, list(it.headers), it.timestamp) for it in client.read(topic)] == written
    with Consumer(settings | {"group.id": "unused", "check.crcs": True}) as consumer:
        consumer.assign([TopicPartition(topic, 0, 0)])
        read = consumer.consume(len(written), MAX_WAIT_S)
    assert [Event(it.value(), it.key(), it.headers() or [], it.timestamp()[1]) for it in read] == written
    assert [it.offset() for it in read] == list(range(len(written)))


@pytest.mark.parametrize("library", ["confluent-kafka", "kafka-python"])
def test_producer_that_a_partition_does_not_know_goes_on_in_order(cluster, client, topic, library):
    """A topic that is made again knows as little of it as one that has forgotten it."""
    if library == "confluent-kafka":
        from confluent_kafka import Producer

        producer = Producer({"bootstrap.servers": cluster.kafka_address, "enable.idempotence": True, "batch.size": 200})
        send = producer.produce
    else:
        from kafka import KafkaProducer

        producer = KafkaProducer(bootstrap_servers=cluster.kafka_address, enable_idempotence=True, batch_size=200)
        send = producer.send
    sent = [b"%050d" % n for n in range(30)]
    try:
        send(topic, b"before")
        producer.flush(MAX_WAIT_S)
        client.delete_topic(topic)
        client.create_topic(topic)
        for value in sent:
            send(topic, value)
        producer.flush(MAX_WAIT_S)
    finally:
        producer.close()
    assert values(client, topic) == sent
