"""What it costs to create, restart and delete a partition or a topic, as their number grows to the limit."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from benchmarks.meter import Measurement
from benchmarks.records import records_of
from benchmarks.systems.base import wait_until
from benchmarks.systems.quorumlog import QuorumlogTopic
from quorumlog import AsyncClient
from quorumlog.client.internal import send_request
from quorumlog.partitions.storage.names import REPLICAS
from quorumlog.protocol.limits import MAX_TOPIC_PARTITIONS
from quorumlog.protocol.replies import Routes
from quorumlog.protocol.requests import Locate

from .trial import Trial, percentile_ms, verify

PARTITION_SIZES = ("small", "medium", "large", "limit")
TOPIC_SIZES = ("small", "large")

_TIMEOUT_S = 300.0
_POLL_S = 0.1
_BYSTANDER_PAUSE_S = 0.05


async def partitions(trial: Trial) -> list[Measurement]:
    """Another topic takes appends during each creation and deletion."""
    brokers, measurements = trial.quorumlog.brokers, []
    bystander = _Bystander(await trial.quorumlog.create_topic(trial.topic_name))
    async with AsyncClient(brokers.address, timeout=_TIMEOUT_S) as client:
        for size, total in zip(PARTITION_SIZES, trial.scale.partition_counts, strict=True):
            firsts = range(0, total, MAX_TOPIC_PARTITIONS)
            shapes = {f"{trial.topic_name}-{size}-{it}": min(total - it, MAX_TOPIC_PARTITIONS) for it in firsts}
            async with bystander.appending():
                with trial.meter() as creating:
                    for name, number in shapes.items():
                        await client.create_topic(name, partitions=number, replicas=3)
                    await _wait_for_leaders(client, shapes)
            brokers.kill(*brokers.ids)
            with trial.meter() as restarting:  # it finds no broker running, and so measures only the time
                brokers.start(*brokers.ids)
                await _wait_for_leaders(client, shapes)
            async with bystander.appending():
                with trial.meter() as deleting:
                    await _delete(trial, client, shapes)
            for step, meter in (("create", creating), ("restart", restarting), ("delete", deleting)):
                measurements.append(Measurement(f"{size}_partitions_{step}", 1000 * meter.elapsed_s / total))
            measurements += [
                creating.measurement(f"{size}_partitions_ready", creating.elapsed_s),
                Measurement(f"{size}_partitions_p99", bystander.take_p99_ms()),
            ]
    await verify(bystander.topic, records_of(), bystander.appended)
    silences = sum(brokers.log_file(n).read_text().count("it has gone silent") for n in brokers.ids)
    return [*measurements, Measurement("partitions_silences", silences)]


async def topics(trial: Trial) -> list[Measurement]:
    """Topics of one partition, one request at a time."""
    measurements = []
    async with AsyncClient(trial.quorumlog.brokers.address, timeout=_TIMEOUT_S) as client:
        for size, total in zip(TOPIC_SIZES, trial.scale.topic_counts, strict=True):
            names = [f"{trial.topic_name}-{size}-{number}" for number in range(total)]
            with trial.meter() as meter:
                for name in names:
                    await client.create_topic(name, replicas=3)
                await _wait_for_leaders(client, names[-1:])
            measurements.append(meter.measurement(f"{size}_topics_create", 1000 * meter.elapsed_s / total))
            await _wait_for_leaders(client, names)
            with trial.meter() as meter:
                await _delete(trial, client, names)
            measurements.append(meter.measurement(f"{size}_topics_delete", 1000 * meter.elapsed_s / total))
    return measurements


class _Bystander:
    """Times appends to a topic that the bulk work should leave alone."""

    def __init__(self, topic: QuorumlogTopic) -> None:
        self.topic = topic
        self.appended = 0
        self._durations_s: list[float] = []

    @asynccontextmanager
    async def appending(self) -> AsyncIterator[None]:
        finished = asyncio.Event()
        async with self.topic.client() as client, asyncio.TaskGroup() as tasks:
            await client.positions(self.topic.name)
            tasks.create_task(self._append_until(finished, client))
            yield
            finished.set()

    def take_p99_ms(self) -> float:
        durations_s, self._durations_s = self._durations_s, []
        return percentile_ms(durations_s, 99)

    async def _append_until(self, finished: asyncio.Event, client: AsyncClient) -> None:
        while not finished.is_set():
            began_s = time.monotonic()
            await client.append(self.topic.name, records_of().at(self.appended))
            self._durations_s.append(time.monotonic() - began_s)
            self.appended += 1
            await asyncio.sleep(_BYSTANDER_PAUSE_S)


async def _wait_for_leaders(client: AsyncClient, names: Iterable[str]) -> None:
    """By a topic's routes, since a `status` of thousands of partitions would add to the work that is being timed."""
    for name in names:

        async def led(name: str = name) -> bool:
            routes = await send_request(client, Locate(name, fresh=True))
            assert isinstance(routes, Routes)
            return None not in routes.leaders

        await wait_until(f"a leader of each partition of {name}", led, poll_s=_POLL_S)


async def _delete(trial: Trial, client: AsyncClient, names: Iterable[str]) -> None:
    """Returns once their files are gone."""
    brokers, topic_ids = trial.quorumlog.brokers, set()
    known = {topic.name: topic.id for topic in await client.topics()}
    for name in names:
        await client.delete_topic(name)
        topic_ids.add(known[name])

    async def gone() -> bool:
        paths = (path for n in brokers.ids for path in (brokers.directory(n) / REPLICAS).iterdir())
        return not any(path.name.partition("-")[0] in topic_ids for path in paths)

    await wait_until("the deletion of the replicas' files", gone, poll_s=_POLL_S)
