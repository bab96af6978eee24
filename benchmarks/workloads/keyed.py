"""Records a second over many partitions, which their keys choose. Each record of the pool has a key of its own."""

import asyncio
import itertools
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack

from benchmarks.errors import VerificationError
from benchmarks.meter import Measurement
from benchmarks.records import Records, records_of
from benchmarks.systems.base import KeyedTopic, Use

from .throughput import steps
from .trial import Trial, check_length

SMALL_BYTES = 100


async def keyed(trial: Trial) -> list[Measurement]:
    """One producer, in bulk."""
    records = records_of()
    keys = _keys_of(records) * 2  # twice, so that a step can run past the end of the pool
    topic = await trial.create_keyed_topic(trial.scale.keyed_partitions)
    async with topic.writer(Use.BULK) as writer:
        count = 16 * trial.scale.keyed_partitions  # enough to reach every leader before the clock starts
        await writer.send_keyed(keys[:count], records.slice(0, count))
        await writer.flush()
        untimed = count
        with trial.meter() as meter:
            for values in steps(records, count, meter, trial.scale.main_s, trial.scale.bulk_bytes):
                start = count % records.period
                await writer.send_keyed(keys[start : start + len(values)], values)
                count += len(values)
            await writer.flush()
    await _verify(topic, records, count, in_order=True)
    await topic.delete()
    return [meter.measurement("keyed", (count - untimed) / meter.elapsed_s)]


async def spread(trial: Trial) -> list[Measurement]:
    """Many clients, each awaiting one small append at a time. So few of those meet in a partition to share a batch."""
    records = records_of(SMALL_BYTES)
    keys = _keys_of(records)
    positions = itertools.count()  # shared even by threads, since taking a number from it is atomic

    def due_until(deadline_s: float) -> Iterator[tuple[bytes, bytes]]:
        for position in positions:
            yield keys[position % records.period], records.at(position)
            if time.monotonic() >= deadline_s:
                return

    async def append_for(duration_s: float) -> int:
        """Gives the count of records so far."""
        nonlocal positions
        deadline_s = time.monotonic() + duration_s
        async with asyncio.TaskGroup() as group:
            for writer in writers:
                group.create_task(writer.append_each(due_until(deadline_s)))
        positions = itertools.count(so_far := next(positions))
        return so_far

    topic = await trial.create_keyed_topic(trial.scale.spread_partitions)
    async with AsyncExitStack() as stack:
        writers = [await stack.enter_async_context(topic.writer(Use.SPREAD)) for _ in range(trial.scale.spread_clients)]
        untimed = await append_for(trial.scale.main_s / 2)  # connects each client to each leader
        with trial.meter() as meter:
            count = await append_for(trial.scale.main_s)
    await _verify(topic, records, count, in_order=False)
    await topic.delete()
    return [meter.measurement("spread", (count - untimed) / meter.elapsed_s)]


def _keys_of(records: Records) -> list[bytes]:
    return [b"user-%d" % number for number in range(records.period)]


async def _verify(topic: KeyedTopic, records: Records, count: int, *, in_order: bool) -> None:
    """Each key is on one partition, which holds each of its records once."""
    await check_length(topic, count)
    keys = _keys_of(records)
    values = dict(zip(keys, records.slice(0, records.period), strict=True))
    homes: dict[bytes, int] = {}
    found: dict[int | None, list[bytes]] = {}
    async for batch in topic.scan(count):
        for partition, key, value in batch:
            if key is None or key not in values or value != values[key]:
                raise VerificationError(f"partition {partition} has a wrong value for the key {key!r}")
            homes[key] = partition
            found.setdefault(partition, []).append(key)
    expected: dict[int | None, list[bytes]] = {}
    for key in itertools.islice(itertools.cycle(keys), count):
        expected.setdefault(homes.get(key), []).append(key)
    if not in_order:
        for each in (*found.values(), *expected.values()):
            each.sort()
    if found != expected:
        raise VerificationError(f"the partitions do not hold their keys' records once each{' and in order' * in_order}")
