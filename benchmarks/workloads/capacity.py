"""What Quorumlog costs with many idle partitions, and with a long log."""

import asyncio
import random
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.errors import VerificationError
from benchmarks.meter import Measurement
from benchmarks.records import RECORD_BYTES, records_of
from benchmarks.systems.base import Use, wait_until
from benchmarks.systems.quorumlog import QuorumlogTopic
from quorumlog import AsyncClient

from .trial import Trial, percentile_ms, verify

GROWTH = 10
_SLICES = 5  # the small log is written in this many, each timed


async def idle(trial: Trial) -> list[Measurement]:
    """Each partition holds one record. Costs are those of the broker that uses the most."""
    brokers = trial.quorumlog.brokers
    values = records_of().slice(0, trial.scale.idle_partitions)
    topic = await trial.quorumlog.create_topic(trial.topic_name, partitions=len(values))
    async with topic.client() as client, client.producer(topic.name) as producer:
        for partition, value in enumerate(values):
            await producer.send(value, partition=partition)
    await topic.settle()
    terms = await _sum_of_terms(topic)
    with trial.meter() as meter:
        await asyncio.sleep(trial.scale.idle_s)
    measurements = [
        meter.measurement("idle_cpu", 100 * max(meter.each_broker_cpu)),
        Measurement("idle_memory", _memory_mb(trial)),
        Measurement("idle_disk", max(_disk_mb(brokers.directory(n)) for n in brokers.ids)),
        Measurement("idle_elections", await _sum_of_terms(topic) - terms),
        Measurement("idle_recovery", await _recovery_ms(trial, topic)),
    ]
    async with topic.client() as client:
        found = [(record.partition, record.value) async for record in client.read(topic.name)]
    if sorted(found) != list(enumerate(values)):
        raise VerificationError("the idle partitions do not each hold the record that they acknowledged")
    return measurements


async def _sum_of_terms(topic: QuorumlogTopic) -> int:
    async with topic.client() as client:
        return sum(partition.term for partition in await topic.partitions(client))


async def _recovery_ms(trial: Trial, topic: QuorumlogTopic) -> float:
    async def all_led() -> bool:
        leaders = [partition.leader for partition in await topic.partitions(client)]
        return len(leaders) == trial.scale.idle_partitions and all(leader in survivors for leader in leaders)

    brokers = trial.quorumlog.brokers
    victim, *survivors = brokers.ids
    async with AsyncClient(",".join(map(brokers.address_of, survivors))) as client:
        await client.status()
        began_s = time.monotonic()
        brokers.kill(victim)
        # Not often: describing every partition takes CPU from the elections.
        await wait_until("a leader of every partition", all_led, poll_s=0.2)
        return (time.monotonic() - began_s) * 1000


async def growth(trial: Trial) -> list[Measurement]:
    """The same measurements on one partition at two lengths, which count the values' bytes before compression."""
    topic = await trial.quorumlog.create_topic(trial.topic_name)
    slice_records = trial.scale.small_log_bytes // RECORD_BYTES // _SLICES
    count = 0
    measurements = []
    for size, slices in (("small", _SLICES), ("large", _SLICES * (GROWTH - 1))):
        rates = []
        async with topic.writer(Use.BULK) as writer:
            for _ in range(slices):
                values = records_of().slice(count, slice_records)
                began_s = time.monotonic()
                await writer.send(values)
                await writer.flush()
                rates.append(slice_records / (time.monotonic() - began_s))
                count += slice_records
        measurements += [
            Measurement(f"{size}_append", median(rates[-_SLICES:])),
            Measurement(f"{size}_memory", _memory_mb(trial)),
        ]
        restarts_ms = []
        for _ in range(trial.scale.restarts):
            restarts_ms.append(await _restart_ms(trial, topic, count))
            count += 1
        measurements.append(Measurement(f"{size}_restart", median(restarts_ms)))
    # Seeks are short enough for the machine's drift to swamp them, so a second small log takes turns with the large.
    small = await trial.quorumlog.create_topic(f"{topic.name}-small")
    async with small.writer(Use.BULK) as writer:
        await writer.send(records_of().slice(0, _SLICES * slice_records))
    await topic.settle()
    small_ms, large_ms = await seeks_ms(trial, {small: _SLICES * slice_records, topic: count})
    measurements += [Measurement("small_seek", small_ms), Measurement("large_seek", large_ms)]
    await verify(topic, records_of(), count)
    return measurements


async def _restart_ms(trial: Trial, topic: QuorumlogTopic, position: int) -> float:
    """From starting three killed brokers to the next acknowledgement."""
    brokers = trial.quorumlog.brokers
    brokers.kill(*brokers.ids)
    began_s = time.monotonic()
    brokers.start(*brokers.ids)
    async with topic.client() as client:
        await client.append(topic.name, records_of().at(position))
        return (time.monotonic() - began_s) * 1000


async def seeks_ms(trial: Trial, counts: dict[QuorumlogTopic, int]) -> list[float]:
    """For each topic, the median time to read one record at a random position."""
    durations_s: dict[QuorumlogTopic, list[float]] = {topic: [] for topic in counts}
    rng = random.Random(0)
    async with AsyncClient(trial.quorumlog.brokers.address) as client:
        for topic in [*counts] * trial.scale.seeks:
            position, began_s = rng.randrange(counts[topic]), time.monotonic()
            found = [record.value async for record in client.read(topic.name, partition=0, start=position, limit=1)]
            durations_s[topic].append(time.monotonic() - began_s)
            if found != [records_of().at(position)]:
                raise VerificationError(f"a seek to position {position} did not find the record appended there")
    return [percentile_ms(each_s, 50) for each_s in durations_s.values()]


def _memory_mb(trial: Trial) -> float:
    return max(psutil.Process(pid).memory_info().rss for pid in trial.cluster.pids()) / 1e6


def _disk_mb(directory: Path) -> float:
    """Blocks in use, folders' too: small files take more than their length."""
    return sum(path.stat().st_blocks for path in directory.rglob("*")) * 512 / 1e6
