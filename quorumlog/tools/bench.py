"""What `bench` does to a topic: append in bulk, read back and verify, then append one record at a time."""

import base64
import math
import random
from collections.abc import Callable, Coroutine, Iterable, Sequence
from time import perf_counter

import anyio
from msgspec import Struct

from quorumlog.client.async_client import AsyncClient
from quorumlog.protocol.errors import QuorumlogError
from quorumlog.protocol.limits import KIB

BATCH_BYTES = 256 * KIB
BATCHES_IN_FLIGHT = 4  # for each partition
SINGLE_APPENDS = 200
MIN_RECORD_BYTES = 16


class Figures(Struct):
    """Rates count the values' bytes before compression. A latency runs from the call for a batch to its ack."""

    records: int
    records_per_s: float
    mb_per_s: float
    p50_ms: float
    p99_ms: float
    read_records_per_s: float
    read_mb_per_s: float


class Results(Struct):
    partitions: list[Figures]
    total: Figures
    single_p50_ms: float
    single_p99_ms: float


def make_values(count: int, size_bytes: int) -> list[bytes]:
    """Distinct JSON objects of exactly this size. Most of each is random, so that compression cannot flatter."""
    rng = random.Random(0)
    values = []
    for number in range(count):
        head = b'{"%x":"' % number
        filler = base64.b64encode(rng.randbytes(size_bytes))[: size_bytes - len(head) - 2]
        values.append(head + filler + b'"}')
    return values


def batch_records(size_bytes: int) -> int:
    return max(1, BATCH_BYTES // size_bytes)


def percentile_ms(latencies_s: Sequence[float], percent: int) -> float:
    """By nearest rank, so that the figure is one that was measured."""
    return round(sorted(latencies_s)[math.ceil(len(latencies_s) * percent / 100) - 1] * 1000, 3)


class PartitionLoad:
    """One partition's share of the records, and what was measured on it."""

    def __init__(self, client: AsyncClient, topic: str, partition: int, values: list[bytes]) -> None:
        self._client = client
        self._topic = topic
        self._partition = partition
        step = batch_records(len(values[0]))
        self._unsent = iter([values[at : at + step] for at in range(0, len(values), step)])
        self._acknowledged: list[tuple[int, list[bytes]]] = []
        self._found: list[bytes | None] = []
        self.records = len(values)
        self.latencies_s: list[float] = []
        self.append_s = 0.0
        self.read_s = 0.0

    async def append(self) -> None:
        began = perf_counter()
        await _together([self._append_batches] * BATCHES_IN_FLIGHT)
        self.append_s = perf_counter() - began

    async def read(self) -> None:
        began = perf_counter()
        async for records in self._client.read(self._topic, partition=self._partition).batches():
            self._found += [record.value for record in records]
        self.read_s = perf_counter() - began

    def verify(self) -> None:
        where = f"verification failed on {self._topic}/{self._partition}"
        if len(self._found) != self.records:
            raise QuorumlogError(f"{where}: {self.records} records were appended and {len(self._found)} read back")
        for position, batch in self._acknowledged:
            if self._found[position : position + len(batch)] != batch:
                raise QuorumlogError(f"{where}: the batch acknowledged at position {position} is not there")

    async def _append_batches(self) -> None:
        for batch in self._unsent:
            began = perf_counter()
            ack = await self._client.append_batch(self._topic, batch, partition=self._partition)
            self.latencies_s.append(perf_counter() - began)
            if ack.position is None:
                raise QuorumlogError("the cluster's validator skips the benchmark's records, so it cannot be measured")
            self._acknowledged.append((ack.position, batch))


async def measure(client: AsyncClient, topic: str, partitions: int, values: list[bytes]) -> Results:
    """`topic` must be empty, and there must be a value for each partition at least."""
    loads = [PartitionLoad(client, topic, n, values[n::partitions]) for n in range(partitions)]
    await client.positions(topic)  # waits for every leader, so that no election is timed
    began = perf_counter()
    await _together(load.append for load in loads)
    appended = perf_counter()
    await _together(load.read for load in loads)
    read = perf_counter()
    for load in loads:
        load.verify()
    singles_s = await _append_singly(client, topic, partitions, values)
    size_bytes = len(values[0])
    latencies_s = [latency for load in loads for latency in load.latencies_s]
    return Results(
        [_figures(load.records, size_bytes, load.append_s, load.read_s, load.latencies_s) for load in loads],
        _figures(len(values), size_bytes, appended - began, read - appended, latencies_s),
        percentile_ms(singles_s, 50),
        percentile_ms(singles_s, 99),
    )


async def _append_singly(client: AsyncClient, topic: str, partitions: int, values: list[bytes]) -> list[float]:
    latencies_s = []
    for number, value in enumerate(values[:SINGLE_APPENDS]):
        began = perf_counter()
        await client.append(topic, value, partition=number % partitions)
        latencies_s.append(perf_counter() - began)
    return latencies_s


def _figures(records: int, size_bytes: int, append_s: float, read_s: float, latencies_s: list[float]) -> Figures:
    megabytes = records * size_bytes / 1e6
    return Figures(
        records=records,
        records_per_s=round(records / append_s, 1),
        mb_per_s=round(megabytes / append_s, 3),
        p50_ms=percentile_ms(latencies_s, 50),
        p99_ms=percentile_ms(latencies_s, 99),
        read_records_per_s=round(records / read_s, 1),
        read_mb_per_s=round(megabytes / read_s, 3),
    )


async def _together(jobs: Iterable[Callable[[], Coroutine[object, object, None]]]) -> None:
    try:
        async with anyio.create_task_group() as tasks:
            for job in jobs:
                tasks.start_soon(job)
    except* QuorumlogError as group:
        raise group.exceptions[0] from None
