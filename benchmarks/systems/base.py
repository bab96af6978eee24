"""What a workload needs of a system."""

import asyncio
import enum
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from benchmarks.errors import BenchmarkError

HOST = "127.0.0.1"
PATIENCE_S = 90.0

Deliver = Callable[[Sequence[bytes | None]], None]
Keyed = tuple[int, bytes | None, bytes | None]  # a record's partition, key and value


class Use(enum.Enum):
    """What a client is about to be used for, so that it can be set up for that."""

    BULK = enum.auto()
    UNBATCHED = enum.auto()  # NATS alone: bulk, with an acknowledgement for each record
    SINGLE = enum.auto()  # one append at a time
    TASKS = enum.auto()  # many tasks, each awaiting its own append
    SPREAD = enum.auto()  # one of many clients, each with one small append at a time
    PACED = enum.auto()  # a steady stream, with a reader waiting at its end
    FAILOVER = enum.auto()  # one append at a time, retried promptly until it is written once


class Writer(Protocol):
    async def append(self, value: bytes) -> None:
        """Return once the record is acknowledged."""

    async def send(self, values: Sequence[bytes]) -> None:
        """Pipeline the records, in order."""

    async def flush(self) -> None:
        """Return once all that were sent are acknowledged."""


class Reader(Protocol):
    async def read(self, count: int, deliver: Deliver) -> None:
        """Deliver at least `count` values from the start, in lists, as they arrive. This waits for unwritten ones."""


class Topic(Protocol):
    """One partition with three replicas. It can be pickled, for a reader in another process."""

    def writer(self, use: Use) -> AbstractAsyncContextManager[Writer]: ...

    def reader(self, use: Use) -> AbstractAsyncContextManager[Reader]: ...

    async def length(self) -> int: ...

    async def leader(self) -> int: ...

    async def delete(self) -> None: ...


class Cluster(Protocol):
    """Brokers 1 to 3."""

    def versions(self) -> dict[str, str]: ...

    def pids(self) -> list[int]: ...

    def kill(self, broker_id: int) -> None: ...

    async def create_topic(self, name: str, *, fsync: bool) -> Topic:
        """Return once it has a leader and three replicas. Only Kafka decides on `fsync` topic by topic."""


class KeyedWriter(Writer, Protocol):
    async def send_keyed(self, keys: Sequence[bytes], values: Sequence[bytes]) -> None:
        """Pipeline the records, each to its key's partition."""

    async def append_each(self, records: Iterator[tuple[bytes, bytes]]) -> None:
        """Append each key and value once the last is acknowledged. Other writers run meanwhile."""


class KeyedTopic(Topic, Protocol):
    """Many partitions, each with three replicas."""

    def writer(self, use: Use) -> AbstractAsyncContextManager[KeyedWriter]: ...

    def scan(self, count: int) -> AsyncIterator[list[Keyed]]:
        """All `count` records, in order within each partition."""


class KeyedCluster(Cluster, Protocol):
    async def create_topic(self, name: str, *, fsync: bool, partitions: int = 1) -> KeyedTopic: ...


async def wait_until(goal: str, reached: Callable[[], Awaitable[bool]], *, poll_s: float = 0.05) -> None:
    deadline_s = time.monotonic() + PATIENCE_S
    while not await reached():
        if time.monotonic() > deadline_s:
            raise BenchmarkError(f"waited {PATIENCE_S:.0f} s for {goal}")
        await asyncio.sleep(poll_s)
