"""Records a second: in bulk, from many tasks, and over many partitions."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.errors import VerificationError
from benchmarks.meter import Measurement, Meter
from benchmarks.records import KIB, RECORD_BYTES, InOrder, Records, check_any_order, records_of
from benchmarks.systems.base import Use
from benchmarks.systems.quorumlog import QuorumlogTopic

from .trial import Trial, check_length

TASKS = 64
_STEP_BYTES = 256 * KIB  # between looks at the clock


async def bulk(trial: Trial, size_bytes: int, use: Use = Use.BULK) -> list[Measurement]:
    """One producer, a call for each record, timed to the last acknowledgement. Then one reader, from the start."""
    records = records_of(size_bytes)
    duration_s = trial.scale.main_s if size_bytes == RECORD_BYTES else trial.scale.side_s
    topic = await trial.create_topic()
    async with topic.writer(use) as writer:
        await writer.send([records.at(0)])  # connects before the clock starts
        await writer.flush()
        count = 1
        with trial.meter() as appending:
            for values in _steps(records, count, appending, duration_s, trial.scale.bulk_bytes):
                await writer.send(values)
                count += len(values)
            await writer.flush()
    await check_length(topic, count)
    check = InOrder(records, count)
    async with topic.reader(Use.BULK) as reader:
        with trial.meter() as reading:
            await reader.read(count, check.take)
    check.finish()
    await topic.delete()
    return [
        appending.measurement(f"append_{size_bytes}", (count - 1) / appending.elapsed_s),
        reading.measurement(f"read_{size_bytes}", count / reading.elapsed_s),
    ]


async def unbatched(trial: Trial) -> list[Measurement]:
    """NATS alone, with `publish_async`: what nats-py offers without setting the batch headers oneself."""
    appending, _ = await bulk(trial, RECORD_BYTES, Use.UNBATCHED)
    return [replace(appending, figure="unbatched")]


async def tasks(trial: Trial) -> list[Measurement]:
    records = records_of()
    count = 1

    async def keep_appending() -> None:
        nonlocal count
        while meter.so_far_s() < trial.scale.main_s:
            count += 1
            await writer.append(records.at(count - 1))

    topic = await trial.create_topic()
    async with topic.writer(Use.TASKS) as writer:
        await writer.append(records.at(0))
        with trial.meter() as meter:
            async with asyncio.TaskGroup() as group:
                for _ in range(TASKS):
                    group.create_task(keep_appending())
    await check_length(topic, count)
    found: list[bytes | None] = []
    async with topic.reader(Use.BULK) as reader:
        await reader.read(count, found.extend)
    check_any_order(found, records.slice(0, count))
    await topic.delete()
    return [meter.measurement("tasks", (count - 1) / meter.elapsed_s)]


async def keyed(trial: Trial) -> list[Measurement]:
    """Quorumlog alone. Each record of the pool has a key of its own."""
    records = records_of()
    keys = {value: b"user-%d" % number for number, value in enumerate(records.slice(0, records.period))}
    topic = await trial.quorumlog.create_topic(trial.topic_name, partitions=trial.scale.keyed_partitions)
    ordered_keys = list(keys.values()) * 2  # twice, so that a step can run past the end of the pool
    count = 0
    async with topic.client() as client, client.producer(topic.name) as producer:
        await client.positions(topic.name)  # connects before the clock starts
        send = producer.send
        with trial.meter() as meter:
            for values in _steps(records, 0, meter, trial.scale.main_s, trial.scale.bulk_bytes):
                start = count % records.period
                for value, key in zip(values, ordered_keys[start : start + len(values)], strict=True):
                    await send(value, key=key)
                count += len(values)
            await producer.flush()
    await _verify_keyed(topic, keys, records.slice(0, count))
    await topic.delete()
    return [meter.measurement("keyed", count / meter.elapsed_s)]


async def _verify_keyed(topic: QuorumlogTopic, keys: dict[bytes, bytes], sent: list[bytes]) -> None:
    """Each key is on one partition, and each partition holds its keys' records in the order of sending."""
    values = {key: value for value, key in keys.items()}
    homes: dict[bytes | None, int] = {}
    found: dict[int, list[bytes | None]] = {}
    async with topic.client() as client:
        async for record in client.read(topic.name):
            if record.value != values.get(record.key or b""):
                raise VerificationError(f"position {record.position} of partition {record.partition} has a wrong value")
            homes[record.key] = record.partition
            found.setdefault(record.partition, []).append(record.key)
    expected: dict[int | None, list[bytes]] = {}
    for value in sent:
        expected.setdefault(homes.get(keys[value]), []).append(keys[value])
    if found != expected:
        raise VerificationError("the partitions do not hold their keys' records once each and in order")


def _steps(records: Records, start: int, meter: Meter, duration_s: float, max_bytes: int) -> Iterator[list[bytes]]:
    step = max(1, _STEP_BYTES // records.size_bytes)
    for position in range(start, start + max_bytes // records.size_bytes, step):
        yield records.slice(position, step)
        if meter.so_far_s() >= duration_s:
            return
