"""The stripped log: a client, a leader and two followers that make only the system calls which none could avoid.

It shows what this machine allows. A target that it misses too is out of any durable log's reach here.
"""

import asyncio
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.processes import Children
from benchmarks.records import KIB, MIB

from . import stripped_server
from .base import HOST, Deliver, Keyed, Use
from .stripped_server import ACK, READER, READY, WRITER

_READ_BYTES = 256 * KIB


class StrippedWriter:
    """Its calls block the event loop, which has nothing else to do meanwhile."""

    def __init__(self, leader: socket.socket, use: Use) -> None:
        self._leader = leader
        self._use = use
        self._gathered: list[bytes] = []
        self._sent_bytes = self._acknowledged_bytes = 0

    async def append(self, value: bytes) -> None:
        gathered = self._gathered
        gathered.append(value)
        if self._use is Use.TASKS:
            await asyncio.sleep(0)  # every other task adds its record, and the first to wake sends them all
        if gathered is self._gathered:
            self._gathered = []
            await self.send(gathered)
            await self.flush()

    async def send(self, values: Sequence[bytes]) -> None:
        self._send(b"\n".join([*values, b""]))

    async def send_keyed(self, keys: Sequence[bytes], values: Sequence[bytes]) -> None:
        await self.send(list(map(b" ".join, zip(keys, values, strict=True))))

    async def append_each(self, records: Iterator[tuple[bytes, bytes]]) -> None:
        def send_next() -> None:
            if record := next(records, None):
                self._send(b"%b %b\n" % record)
            else:
                finished.set_result(None)

        def receive() -> None:
            try:
                self._receive_ack()
                send_next()
            except (BenchmarkError, OSError) as error:
                finished.set_exception(error)

        loop = asyncio.get_running_loop()
        finished: asyncio.Future[None] = loop.create_future()
        loop.add_reader(self._leader, receive)
        try:
            send_next()
            await finished
        finally:
            loop.remove_reader(self._leader)

    async def flush(self) -> None:
        while self._acknowledged_bytes < self._sent_bytes:
            self._receive_ack()

    def _send(self, lines: bytes) -> None:
        self._leader.sendall(lines)
        self._sent_bytes += len(lines)

    def _receive_ack(self) -> None:
        if not (ack := self._leader.recv(ACK.size, socket.MSG_WAITALL)):
            raise BenchmarkError("the stripped log's leader has ended")
        [self._acknowledged_bytes] = ACK.unpack(ack)


@dataclass(frozen=True)
class StrippedTopic:
    port: int
    paths: list[Path]  # the leader's first

    @asynccontextmanager
    async def writer(self, use: Use) -> AsyncIterator[StrippedWriter]:
        with self._connect(WRITER) as leader:
            yield StrippedWriter(leader, use)

    @asynccontextmanager
    async def reader(self, use: Use) -> AsyncIterator["StrippedTopic"]:
        yield self

    async def read(self, count: int, deliver: Deliver) -> None:
        for lines in self._lines(count):
            deliver(lines)

    async def scan(self, count: int) -> AsyncIterator[list[Keyed]]:
        """All partitions share the one file, as they could a write-ahead log."""
        for lines in self._lines(count):
            yield [(0, key, value) for key, _, value in (line.partition(b" ") for line in lines)]

    async def length(self) -> int:
        """Of the second longest file, which is what a majority holds."""
        lengths = []
        for path in self.paths:
            with path.open("rb") as file:
                lengths.append(0)
                while (chunk := file.read(MIB)) and chunk[0]:  # zeros follow the last line
                    lengths[-1] += chunk.count(b"\n")
        return sorted(lengths)[1]

    async def leader(self) -> int:
        return 1

    async def delete(self) -> None:
        for path in self.paths:
            path.unlink()

    def _lines(self, count: int) -> Iterator[list[bytes]]:
        with self._connect(READER) as leader:
            unfinished = b""
            while count > 0:
                if not (chunk := leader.recv(_READ_BYTES)):
                    raise BenchmarkError("the stripped log's leader has ended")
                lines = chunk.split(b"\n")
                lines[0] = unfinished + lines[0]
                unfinished = lines.pop()
                count -= len(lines)
                if lines:
                    yield lines

    def _connect(self, role: bytes) -> socket.socket:
        leader = _without_delay(socket.create_connection((HOST, self.port)))
        leader.sendall(role)
        return leader


class StrippedCluster:
    """Each topic gets three new processes, and those of the last one end."""

    def __init__(self, children: Children, directory: Path) -> None:
        self._children = children
        self._directory = directory
        self._processes: list[subprocess.Popen[bytes]] = []

    def versions(self) -> dict[str, str]:
        return {}

    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def kill(self, broker_id: int) -> None:
        raise BenchmarkError("the stripped log elects no leader")

    async def create_topic(self, name: str, *, fsync: bool, partitions: int = 1) -> StrippedTopic:
        for process in self._processes:
            with process:
                process.kill()
        paths = [self._directory / f"{name}.{copy}" for copy in (1, 2, 3)]
        with ExitStack() as stack:
            listener = stack.enter_context(_without_delay(socket.create_server((HOST, 0))))
            port = listener.getsockname()[1]
            dialled = [stack.enter_context(_without_delay(socket.create_connection((HOST, port)))) for _ in paths[1:]]
            accepted = [stack.enter_context(listener.accept()[0]) for _ in dialled]
            self._processes = list(map(self._spawn, paths, [[listener, *accepted], *([it] for it in dialled)]))
        if any(process.stdout and process.stdout.read(1) != READY for process in self._processes):
            raise BenchmarkError(f"the stripped log could not start; it needs O_DIRECT in {self._directory}")
        return StrippedTopic(port, paths)

    def _spawn(self, path: Path, sockets: Sequence[socket.socket]) -> subprocess.Popen[bytes]:
        numbers = [each.fileno() for each in sockets]
        command = [sys.executable, "-I", "-S", stripped_server.__file__, str(path), *map(str, numbers)]
        return self._children.spawn(command, pass_fds=numbers, stdout=subprocess.PIPE)


def _without_delay(each: socket.socket) -> socket.socket:
    """A listener passes this on to the connections that it accepts."""
    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return each


@asynccontextmanager
async def start(directory: Path) -> AsyncIterator[StrippedCluster]:
    with Children() as children:
        yield StrippedCluster(children, directory)
