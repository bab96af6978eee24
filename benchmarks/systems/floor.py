"""The floor: the same bytes written and fsynced to three files at once, with no broker, network or compression."""

import os
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from io import BufferedWriter
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.records import MIB

from .base import Deliver, Use

_SYNC_BYTES = 8 * MIB  # as much as a Quorumlog producer leaves unacknowledged


class FloorWriter:
    def __init__(self, files: list[BufferedWriter], threads: ThreadPoolExecutor) -> None:
        self._files = files
        self._threads = threads
        self._unsynced_bytes = 0

    async def append(self, value: bytes) -> None:
        await self.send([value])
        await self.flush()

    async def send(self, values: Sequence[bytes]) -> None:
        lines = b"\n".join([*values, b""])
        for file in self._files:
            file.write(lines)
            file.flush()
        self._unsynced_bytes += len(lines)
        if self._unsynced_bytes >= _SYNC_BYTES:
            await self.flush()

    async def flush(self) -> None:
        list(self._threads.map(os.fsync, self._files))
        self._unsynced_bytes = 0


@dataclass(frozen=True)
class FloorTopic:
    paths: list[Path]

    @asynccontextmanager
    async def writer(self, use: Use) -> AsyncIterator[FloorWriter]:
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("ab")) for path in self.paths]
            yield FloorWriter(files, stack.enter_context(ThreadPoolExecutor(len(files))))

    @asynccontextmanager
    async def reader(self, use: Use) -> AsyncIterator["FloorTopic"]:
        yield self

    async def read(self, count: int, deliver: Deliver) -> None:
        with self.paths[0].open("rb") as file:
            while lines := file.read(MIB) + file.readline():
                deliver(lines.split(b"\n")[:-1])

    async def length(self) -> int:
        with self.paths[-1].open("rb") as file:
            return sum(chunk.count(b"\n") for chunk in iter(lambda: file.read(MIB), b""))

    async def leader(self) -> int:
        raise BenchmarkError("the floor has no leader")

    async def delete(self) -> None:
        for path in self.paths:
            path.unlink()


@dataclass
class Floor:
    directory: Path

    def versions(self) -> dict[str, str]:
        return {}

    def pids(self) -> list[int]:
        return []

    def kill(self, broker_id: int) -> None:
        raise BenchmarkError("the floor has no broker")

    async def create_topic(self, name: str, *, fsync: bool) -> FloorTopic:
        return FloorTopic([self.directory / f"{name}.{copy}" for copy in (1, 2, 3)])


@asynccontextmanager
async def start(directory: Path) -> AsyncIterator[Floor]:
    yield Floor(directory)
