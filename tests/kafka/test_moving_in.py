"""What a team that comes from Kafka meets in its first weeks."""

import os
from contextlib import contextmanager

import pytest

from quorumlog import Rejected
from tests.processes.support import MAX_WAIT_S, call, new_name, saved_positions, values, wait_until

pytestmark = pytest.mark.thorough

QUICK = {"topic.metadata.refresh.interval.ms": 200, "reconnect.backoff.max.ms": 200, "log_level": 0}


@contextmanager
def subscribed(cluster, group, topic):
    from confluent_kafka import Consumer

    settings = {"bootstrap.servers": cluster.kafka_address, "group.id": group, "auto.offset.reset": "earliest"}
    with Consumer(settings | QUICK | {"enable.auto.commit": False, "heartbeat.interval.ms": 200}) as consumer:
        consumer.subscribe([topic])
        yield consumer


def next_record(consumer):
    [record] = wait_until(lambda: [it for it in consumer.consume(1, 0.1) if not it.error()])
    return record.partition(), record.offset(), record.value()


def test_pattern_finds_a_later_topic_and_its_later_partitions(cluster, client):
    topic = new_name()
    with subscribed(cluster, topic, f"^{topic}-.*") as consumer:
        assert consumer.poll(MAX_WAIT_S).error().name() == "UNKNOWN_TOPIC_OR_PART"
        client.create_topic(f"{topic}-a")
        client.append(f"{topic}-a", b"first")
        assert next_record(consumer) == (0, 0, b"first")
        consumer.commit(asynchronous=False)
        client.alter_topic(f"{topic}-a", partitions=2)
        client.append(f"{topic}-a", b"second", partition=1)
        assert next_record(consumer) == (1, 0, b"second")


def test_describe_shows_what_a_kafka_member_holds_before_it_has_committed(cluster, client):
    topic = client.create_topic(new_name(), partitions=2).name
    client.append_batch(topic, [b"a", b"b"], partition=1)
    with subscribed(cluster, topic, topic) as consumer:
        next_record(consumer)
        status = client.describe_group(topic)
        assert [(it.member, it.lag) for it in status.partitions] == [(consumer.memberid(), 0), (consumer.memberid(), 2)]
        assert b"without a partition" not in call("group", "describe", topic, server=cluster.address).stdout


def test_native_and_kafka_consumers_take_turns_in_a_group(cluster, client, topic):
    client.append_batch(topic, [b"a", b"b", b"c"])
    with subscribed(cluster, topic, topic) as consumer:
        next_record(consumer)
        consumer.commit(asynchronous=False)
        with pytest.raises(Rejected, match="another kind of consumer"), client.consumer(topic, group=topic) as native:
            next(iter(native))
    with client.consumer(topic, group=topic) as native:
        assert next(iter(native)).value == b"b"
        native.commit()
    with subscribed(cluster, topic, topic) as consumer:
        assert next_record(consumer) == (0, 2, b"c")


def test_group_that_retention_has_passed_goes_on_from_the_start(cluster, client):
    topic = client.create_topic(new_name(), segment_bytes=1024).name
    client.append(topic, b"read")
    with subscribed(cluster, topic, topic) as consumer:
        next_record(consumer)
        consumer.commit(asynchronous=False)
    for _ in range(8):
        client.append(topic, os.urandom(1100))
    client.alter_topic(topic, retention_bytes=2048)
    start = wait_until(lambda: (span := client.positions(topic)[0]).start > 1 and span.start)
    with subscribed(cluster, topic, topic) as consumer:
        assert start <= next_record(consumer)[1] <= client.positions(topic)[0].start


def test_consumer_follows_a_topic_that_is_made_again(cluster, client, topic):
    client.append_batch(topic, [b"a", b"b"])
    with subscribed(cluster, topic, topic) as consumer:
        assert [next_record(consumer)[2] for _ in range(2)] == [b"a", b"b"]
        consumer.commit(asynchronous=False)
        client.delete_topic(topic)
        client.create_topic(topic)
        client.append(topic, b"new")
        assert next_record(consumer) == (0, 0, b"new")


def test_clients_outlive_the_death_of_every_broker(cluster, client, topic):
    from confluent_kafka import Producer

    settings = {"bootstrap.servers": cluster.kafka_address, "enable.idempotence": True}
    with Producer(settings | QUICK) as producer, subscribed(cluster, topic, topic) as consumer:
        producer.produce(topic, b"before")
        assert next_record(consumer) == (0, 0, b"before")
        consumer.commit(asynchronous=False)
        cluster.kill(*cluster.ids)
        producer.produce(topic, b"meanwhile")
        cluster.start(*cluster.ids)
        assert next_record(consumer) == (0, 1, b"meanwhile")
    assert (values(client, topic), saved_positions(client, topic)) == ([b"before", b"meanwhile"], [1])
