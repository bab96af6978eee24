"""Records a second on one partition, in bulk and from many tasks."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.meter import Measurement, Meter
from benchmarks.records import KIB, RECORD_BYTES, InOrder, Records, check_any_order, records_of
from benchmarks.systems.base import Use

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
            for values in steps(records, count, appending, duration_s, trial.scale.bulk_bytes):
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


def steps(records: Records, start: int, meter: Meter, duration_s: float, max_bytes: int) -> Iterator[list[bytes]]:
    step = max(1, _STEP_BYTES // records.size_bytes)
    for position in range(start, start + max_bytes // records.size_bytes, step):
        yield records.slice(position, step)
        if meter.so_far_s() >= duration_s:
            return
