"""A JetStream stream, through nats-py."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import nats
import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.api import Header, PubAck, StreamInfo

from ..errors import BenchmarkError
from ..records import MIB
from .base import PATIENCE_S, Deliver, Use, wait_until

WINDOW_RECORDS = 4000
WINDOW_BYTES = 16 * MIB
RETRY_AFTER_S = 0.1


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[Client]:
    async def ignore(error: Exception) -> None:
        """The default logs a traceback for each refused connection. Errors that matter are raised by the calls."""

    connection = await nats.connect(
        url, error_cb=ignore, allow_reconnect=False, max_reconnect_attempts=1, reconnect_time_wait=0
    )
    try:
        yield connection
    finally:
        await connection.close()


class NatsWriter:
    def __init__(self, connection: Client, subject: str) -> None:
        self._stream = connection.jetstream(timeout=PATIENCE_S, publish_async_max_pending=WINDOW_RECORDS)
        self._subject = subject
        self._acks: deque[asyncio.Future[PubAck]] = deque()

    async def append(self, value: bytes) -> None:
        await self._stream.publish(self._subject, value)

    async def send(self, values: Iterable[bytes]) -> None:
        acks, publish, subject = self._acks, self._stream.publish_async, self._subject
        for value in values:
            if len(acks) >= WINDOW_RECORDS or len(acks) * len(value) >= WINDOW_BYTES:
                await acks.popleft()
            acks.append(await publish(subject, value))

    async def flush(self) -> None:
        while self._acks:
            await self._acks.popleft()


class RetryingWriter(NatsWriter):
    """nats-py does not retry. The id lets the stream drop a repeat."""

    _appended = 0

    async def append(self, value: bytes) -> None:
        async def acknowledged() -> bool:
            try:
                await self._stream.publish(self._subject, value, timeout=RETRY_AFTER_S, headers=headers)
            except nats.errors.Error:
                return False
            return True

        self._appended += 1
        headers = {Header.MSG_ID.value: str(self._appended)}
        await wait_until("an acknowledgement", acknowledged, poll_s=0.01)


@dataclass
class NatsReader:
    connection: Client
    subject: str

    async def read(self, count: int, deliver: Deliver) -> None:
        async def receive(message: Msg) -> None:
            values.append(message.data)
            arrived.set()

        values: list[bytes] = []
        arrived = asyncio.Event()
        stream = self.connection.jetstream()
        await stream.subscribe(self.subject, stream=self.subject, cb=receive, ordered_consumer=True)
        while count > 0:
            await arrived.wait()
            arrived.clear()
            count -= len(values)
            deliver(values)
            values = []


@dataclass(frozen=True)
class NatsTopic:
    urls: dict[int, str]
    name: str

    @asynccontextmanager
    async def writer(self, use: Use) -> AsyncIterator[NatsWriter]:
        leader = await self.leader()
        if use is Use.FAILOVER:
            # Through a server that survives, so that no reconnection adds to the gap.
            async with connect(next(url for n, url in self.urls.items() if n != leader)) as connection:
                yield RetryingWriter(connection, self.name)
        else:
            async with connect(self.urls[leader]) as connection:
                yield NatsWriter(connection, self.name)

    @asynccontextmanager
    async def reader(self, use: Use) -> AsyncIterator[NatsReader]:
        async with connect(self.urls[await self.leader()]) as connection:
            yield NatsReader(connection, self.name)

    async def length(self) -> int:
        return (await self._describe()).state.messages

    async def leader(self) -> int:
        replicas = (await self._describe()).cluster
        if replicas is None or replicas.leader is None:
            raise BenchmarkError(f"the stream {self.name} has no leader")
        return int(replicas.leader.removeprefix("broker-"))

    async def delete(self) -> None:
        async with connect(self.urls[1]) as connection:
            await connection.jetstream(timeout=PATIENCE_S).delete_stream(self.name)

    async def _describe(self) -> StreamInfo:
        for url in self.urls.values():
            try:
                async with connect(url) as connection:
                    return await connection.jetstream().stream_info(self.name)
            except (OSError, nats.errors.NoServersError):  # this is the server that was killed
                continue
        raise BenchmarkError("no NATS server is running")
