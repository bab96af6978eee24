"""A Kafka topic, through confluent-kafka. Its calls block the event loop, which has nothing else to do meanwhile."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from benchmarks.errors import BenchmarkError
from benchmarks.records import KIB, MIB

from .base import PATIENCE_S, Deliver, Keyed, Use

MAX_BATCH_BYTES = 8 * MIB
_POLL_S = 0.1

_PRODUCER = {"acks": "all", "compression.type": "lz4", "message.max.bytes": MAX_BATCH_BYTES}
# Records gather while a request is out. With no limit, each goes alone, and the broker falls seconds behind.
_SELF_BATCHING = {"linger.ms": 0, "max.in.flight": 1}
_PRODUCER_BY_USE: dict[Use, dict[str, Any]] = {
    Use.BULK: {
        "linger.ms": 100,
        "batch.size": 4 * MIB,
        "batch.num.messages": 100_000,
        "queue.buffering.max.kbytes": 32 * KIB,
        "queue.buffering.max.messages": 1_000_000,
        "delivery.report.only.error": True,
    },
    Use.SINGLE: {"linger.ms": 0},
    Use.TASKS: _SELF_BATCHING,
    Use.SPREAD: {"linger.ms": 0, "compression.type": "none"},  # a batch is one small record, which lz4 only lengthens
    Use.PACED: _SELF_BATCHING,
    Use.FAILOVER: {
        "linger.ms": 0,
        "enable.idempotence": True,
        "retry.backoff.ms": 10,
        "retry.backoff.max.ms": 50,
        "topic.metadata.refresh.interval.ms": 100,
    },
}
_CONSUMER: dict[str, Any] = {
    "group.id": "unused",
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "max.partition.fetch.bytes": 4 * MIB,
    "queued.min.messages": 20_000,
    "fetch.queue.backoff.ms": 1,  # the default stops fetching for a second whenever the local queue is full
    "fetch.error.backoff.ms": 5,
}
_CONSUME_RECORDS = 200


def client_settings(servers: str) -> dict[str, Any]:
    return {
        "bootstrap.servers": servers,
        "socket.nagle.disable": True,
        "enable.metrics.push": False,
        "reconnect.backoff.ms": 10,
        "reconnect.backoff.max.ms": 100,
        "log_level": 0,  # it would log each refused connection; errors that matter are raised
    }


class KafkaWriter:
    def __init__(self, settings: dict[str, Any], topic: str) -> None:
        self._errors: list[KafkaError] = []
        self._producer = Producer(settings | {"on_delivery": self._note_error})
        self._producer.list_topics(topic, PATIENCE_S)  # or the first record waits a second for metadata
        self._topic = topic

    async def append(self, value: bytes) -> None:
        outcome: list[KafkaError | None] = []
        self._producer.produce(self._topic, value, partition=0, on_delivery=lambda error, _: outcome.append(error))
        await asyncio.sleep(0)  # every other task sends its record before this one blocks
        while not outcome:
            self._producer.poll(_POLL_S)
        if outcome[0]:
            raise KafkaException(outcome[0])

    async def send(self, values: Sequence[bytes]) -> None:
        produce, topic = self._producer.produce, self._topic
        for value in values:
            while True:
                try:
                    produce(topic, value)
                    break
                except BufferError:
                    self._producer.poll(0.002)
        self._producer.poll(0)

    async def send_keyed(self, keys: Sequence[bytes], values: Sequence[bytes]) -> None:
        produce, topic = self._producer.produce, self._topic
        for key, value in zip(keys, values, strict=True):
            while True:
                try:
                    produce(topic, value, key)
                    break
                except BufferError:
                    self._producer.poll(0.002)
        self._producer.poll(0)

    async def append_each(self, records: Iterator[tuple[bytes, bytes]]) -> None:
        """On a thread, since a producer can only be waited for by blocking, which would hold up the others."""

        def append_each() -> None:
            outcomes: list[KafkaError | None] = []
            for sent, (key, value) in enumerate(records, 1):
                self._producer.produce(self._topic, value, key, on_delivery=lambda error, _: outcomes.append(error))
                while len(outcomes) < sent:
                    self._producer.poll(_POLL_S)
                if outcomes[-1]:
                    raise KafkaException(outcomes[-1])

        with ThreadPoolExecutor(1) as thread:
            await asyncio.wrap_future(thread.submit(append_each))

    async def flush(self) -> None:
        if unacknowledged := self._producer.flush(PATIENCE_S):
            raise BenchmarkError(f"Kafka left {unacknowledged} records unacknowledged for {PATIENCE_S:.0f} s")
        if self._errors:
            raise KafkaException(self._errors[0])

    def close(self) -> None:
        self._producer.purge()
        self._producer.close()

    def _note_error(self, error: KafkaError | None, message: Message) -> None:
        if error:
            self._errors.append(error)


@dataclass
class KafkaReader:
    consumer: Consumer
    topic: str
    use: Use

    async def read(self, count: int, deliver: Deliver) -> None:
        self.consumer.assign([TopicPartition(self.topic, 0, 0)])
        while count > 0:
            # `consume` waits for all that it is asked for, so a prompt reader waits for one and then takes the rest.
            if self.use is Use.PACED:
                messages = self.consumer.consume(1, _POLL_S) + self.consumer.consume(_CONSUME_RECORDS, 0)
            else:
                messages = self.consumer.consume(min(count, _CONSUME_RECORDS), _POLL_S)
            if messages:
                deliver([message.value() for message in messages])
                count -= len(messages)
            else:
                await asyncio.sleep(0)  # lets a deadline end the wait


@dataclass(frozen=True)
class KafkaTopic:
    servers: str
    name: str
    jars: Path  # of Kafka's tools
    partitions: int = 1

    @asynccontextmanager
    async def writer(self, use: Use) -> AsyncIterator[KafkaWriter]:
        with closing(
            KafkaWriter(client_settings(self.servers) | _PRODUCER | _PRODUCER_BY_USE[use], self.name)
        ) as writer:
            yield writer

    @asynccontextmanager
    async def reader(self, use: Use) -> AsyncIterator[KafkaReader]:
        with closing(Consumer(client_settings(self.servers) | _CONSUMER)) as consumer:
            self._end(consumer)  # connects to the leader
            yield KafkaReader(consumer, self.name, use)

    async def scan(self, count: int) -> AsyncIterator[list[Keyed]]:
        with closing(Consumer(client_settings(self.servers) | _CONSUMER)) as consumer:
            consumer.assign([TopicPartition(self.name, partition, 0) for partition in range(self.partitions)])
            while count > 0:
                messages = consumer.consume(min(count, _CONSUME_RECORDS), _POLL_S)
                count -= len(messages)
                yield [(message.partition() or 0, message.key(), message.value()) for message in messages]
                await asyncio.sleep(0)  # lets a deadline end the wait

    async def length(self) -> int:
        with closing(Consumer(client_settings(self.servers) | _CONSUMER)) as consumer:
            return self._end(consumer)

    async def leader(self) -> int:
        metadata = AdminClient(client_settings(self.servers)).list_topics(self.name, PATIENCE_S)
        return int(metadata.topics[self.name].partitions[0].leader)

    async def delete(self) -> None:
        admin = AdminClient(client_settings(self.servers))
        admin.delete_topics([self.name])[self.name].result(PATIENCE_S)

    def _end(self, consumer: Consumer) -> int:
        partitions = (TopicPartition(self.name, partition) for partition in range(self.partitions))
        return sum(consumer.get_watermark_offsets(partition, PATIENCE_S)[1] for partition in partitions)
