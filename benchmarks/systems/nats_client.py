"""A JetStream stream, through nats-py."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

import nats
import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.api import AckPolicy, ClusterInfo, ConsumerConfig, ConsumerInfo, Header, PubAck, StreamInfo

from benchmarks.errors import BenchmarkError
from benchmarks.records import MIB

from .base import PATIENCE_S, Deliver, Use, wait_until

_BATCH_RECORDS = 512
_WINDOW_BATCHES = 8
_WINDOW_RECORDS = 1000
_WINDOW_BYTES = 16 * MIB
_RETRY_AFTER_S = 0.1
_PLACEMENTS = 100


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
        self._stream = connection.jetstream(timeout=PATIENCE_S, publish_async_max_pending=_WINDOW_RECORDS)
        self._subject = subject
        self._acks: deque[asyncio.Future[PubAck]] = deque()

    async def append(self, value: bytes) -> None:
        await self._stream.publish(self._subject, value)

    async def send(self, values: Sequence[bytes]) -> None:
        acks, publish, subject = self._acks, self._stream.publish_async, self._subject
        for value in values:
            if len(acks) >= _WINDOW_RECORDS or len(acks) * len(value) >= _WINDOW_BYTES:
                await acks.popleft()
            acks.append(await publish(subject, value))

    async def flush(self) -> None:
        while self._acks:
            await self._acks.popleft()


class BatchingWriter(NatsWriter):
    """Atomic batches, of which only the last record is acknowledged: faster than `publish_async`."""

    def __init__(self, connection: Client, subject: str) -> None:
        super().__init__(connection, subject)
        self._connection = connection
        self._batches = 0

    async def send(self, values: Sequence[bytes]) -> None:
        if len(values) == 1:
            await super().send(values)
            return
        publish, subject = self._connection.publish, self._subject
        id_header, sequence_header = Header.BATCH_ID.value, Header.BATCH_SEQUENCE.value
        for start in range(0, len(values), _BATCH_RECORDS):
            if len(self._acks) >= _WINDOW_BATCHES:
                await self._acks.popleft()
            *body, last = values[start : start + _BATCH_RECORDS]
            self._batches += 1
            batch_id = str(self._batches)
            for sequence, value in enumerate(body, 1):
                await publish(subject, value, headers={id_header: batch_id, sequence_header: str(sequence)})
            commit = {id_header: batch_id, sequence_header: str(len(body) + 1), Header.BATCH_COMMIT.value: "1"}
            self._acks.append(await self._stream.publish_async(subject, last, headers=commit))
            await asyncio.sleep(0)  # nats-py writes to its socket from another task


class RetryingWriter(NatsWriter):
    """nats-py does not retry. The id lets the stream drop a repeat."""

    _appended = 0

    async def append(self, value: bytes) -> None:
        async def acknowledged() -> bool:
            try:
                await self._stream.publish(self._subject, value, timeout=_RETRY_AFTER_S, headers=headers)
            except nats.errors.Error:
                return False
            return True

        self._appended += 1
        headers = {Header.MSG_ID.value: str(self._appended)}
        await wait_until("an acknowledgement", acknowledged, poll_s=0.01)


@dataclass
class NatsReader:
    connection: Client
    consumer: ConsumerInfo

    async def read(self, count: int, deliver: Deliver) -> None:
        async def receive(message: Msg) -> None:
            values.append(message.data)
            arrived.set()

        values: list[bytes] = []
        arrived = asyncio.Event()
        stream = self.connection.jetstream()
        await stream.subscribe_bind(self.consumer.stream_name, self.consumer.config, self.consumer.name, cb=receive)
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
                yield (BatchingWriter if use is Use.BULK else NatsWriter)(connection, self.name)

    @asynccontextmanager
    async def reader(self, use: Use) -> AsyncIterator[NatsReader]:
        """A push consumer without acks, which reads faster than an ordered consumer or large pulls."""
        leader = await self.leader()
        async with connect(self.urls[leader]) as connection:
            stream = connection.jetstream(timeout=PATIENCE_S)
            settings = ConsumerConfig(
                deliver_subject=connection.new_inbox(),
                ack_policy=AckPolicy.NONE,
                flow_control=True,
                idle_heartbeat=5,
                num_replicas=1,
                mem_storage=True,
            )
            # The cluster draws a consumer's server at random. The leader hears of a record first, and saves a hop.
            for _ in range(_PLACEMENTS):
                consumer = await stream.add_consumer(self.name, settings)
                if _leader_of(consumer.cluster) == leader:
                    yield NatsReader(connection, consumer)
                    return
                await stream.delete_consumer(self.name, consumer.name)
            raise BenchmarkError(f"NATS put none of {_PLACEMENTS} consumers on the leader of {self.name}")

    async def length(self) -> int:
        return (await self._describe()).state.messages

    async def leader(self) -> int:
        return _leader_of((await self._describe()).cluster)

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


def _leader_of(replicas: ClusterInfo | None) -> int:
    if replicas is None or replicas.leader is None:
        raise BenchmarkError("NATS names no leader")
    return int(replicas.leader.removeprefix("broker-"))
