"""The client for asyncio and trio."""

from collections.abc import Iterable
from functools import partial
from typing import Self

import anyio
from anyio.abc import TaskGroup

from ...protocol.cluster import ClusterStatus, Group, GroupStatus, PositionRange, Topic
from ...protocol.records import Ack, Data, Event
from ...protocol.replies import Reply
from ...protocol.requests import Request
from .appends import draft_batch, draft_record
from .arguments import HeadersLike, options_of, seconds, seeds_of, topic_name
from .core import Core
from .exchange import ask_all
from .groups import admin
from .groups.consumers import AsyncConsumer
from .groups.terms import terms_of
from .producers import AsyncProducer
from .readers import AsyncReader
from .security import TlsLike, secured
from .selection import ConsistencyName, StartLike, select
from .surroundings import Surroundings


class AsyncClient:
    """Use it in `async with`, which owns its tasks and connections. Any number of tasks may share it.

    `servers` is "HOST:PORT,HOST:PORT", by default from QUORUMLOG_SERVER. `timeout` is each call's, in seconds.
    `token` defaults to QUORUMLOG_TOKEN. `tls` is a CA file, True for the system's authorities, or an SSLContext, and
    defaults to QUORUMLOG_TLS_CA or QUORUMLOG_TLS.
    """

    def __init__(
        self, servers: str | None = None, *, timeout: float = 30, token: str | None = None, tls: TlsLike = None
    ) -> None:
        self._seeds = seeds_of(servers)
        self._timeout_s = seconds(timeout)
        self._surroundings = secured(token, tls)
        self._tasks: TaskGroup | None = None
        self._entered: Core | None = None
        self._leaving = False

    @classmethod
    def _create(cls, servers: str, timeout: float, surroundings: Surroundings) -> Self:
        """A client that takes nothing from the environment, for simulations and listeners."""
        client = cls(servers, timeout=timeout, token="", tls=False)
        client._surroundings = surroundings
        return client

    async def __aenter__(self) -> Self:
        if self._tasks:
            raise RuntimeError("an AsyncClient is entered once; share it as it is, or make another")
        self._tasks = await anyio.create_task_group().__aenter__()
        ready = anyio.Event()
        self._tasks.start_soon(self._host, ready)
        try:
            await ready.wait()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._tasks
        self._leaving = True
        if self._entered:
            self._entered.scheduler.close()
        try:
            # The task group is not shown the body's exception, which it would wrap in an ExceptionGroup.
            await self._tasks.__aexit__(None, None, None)
        except BaseExceptionGroup as errors:
            if errors.split(KeyboardInterrupt)[1] is None:  # trio raises it in whichever task happens to run
                raise KeyboardInterrupt from None
            raise

    async def create_topic(
        self,
        name: str,
        *,
        partitions: int = 1,
        replicas: int | None = None,
        retention_ms: int | None = None,
        retention_bytes: int | None = None,
        segment_bytes: int | None = None,
        index_keys: bool = False,
        exist_ok: bool = False,
    ) -> Topic:
        """With `exist_ok`, a topic that is already there is returned as it is, whatever its settings."""
        return await self._core.create_topic(
            name, partitions, replicas, retention_ms, retention_bytes, segment_bytes, index_keys, exist_ok
        )

    async def alter_topic(
        self,
        name: str,
        *,
        retention_ms: int | None = None,
        retention_bytes: int | None = None,
        segment_bytes: int | None = None,
        partitions: int | None = None,
        replicas: int | None = None,
    ) -> Topic:
        """None leaves a setting as it is, and 0 turns a retention off.

        With more `partitions`, most keys go to another than before. Replicas are added or dropped in the background.
        """
        return await self._core.alter_topic(name, retention_ms, retention_bytes, segment_bytes, partitions, replicas)

    async def delete_topic(self, name: str) -> None:
        await self._core.delete_topic(name)

    async def topics(self) -> list[Topic]:
        return await self._core.topics()

    async def status(self) -> ClusterStatus:
        return await self._core.status()

    async def transfer_leader(self, topic: str, partition: int, *, to: int) -> None:
        """Make a broker the partition's preferred leader, and wait until it leads."""
        await self._core.transfer_leader(topic, partition, to)

    async def positions(self, topic: str, *, consistency: ConsistencyName = "linearizable") -> list[PositionRange]:
        return await self._core.positions(topic, consistency)

    async def append(
        self,
        topic: str,
        value: Data | Event,
        *,
        key: Data = None,
        partition: int | None = None,
        headers: HeadersLike = (),
        timestamp: int | None = None,
        expected_position: int | None = None,
        expected_version: int | None = None,
        source: str | None = None,
        sequence: int | None = None,
    ) -> Ack:
        """The record is durable on return. Without a key or a partition, calls take the partitions in turn."""
        core, options = self._core, options_of(expected_position, expected_version, source, sequence)
        draft = draft_record(topic, value, key, partition, headers, timestamp, options, core.wall_ms)
        return await core.scheduler.wait_for(partial(core.appender.start, draft))

    async def append_batch(
        self,
        topic: str,
        values: Iterable[Data | Event],
        *,
        key: Data = None,
        partition: int | None = None,
        headers: HeadersLike = (),
        timestamp: int | None = None,
        expected_position: int | None = None,
        expected_version: int | None = None,
        source: str | None = None,
        sequence: int | None = None,
    ) -> Ack:
        """Append all of the records to one partition, side by side, or none of them."""
        core, options = self._core, options_of(expected_position, expected_version, source, sequence)
        draft = draft_batch(topic, values, key, partition, headers, timestamp, options, core.wall_ms)
        return await core.scheduler.wait_for(partial(core.appender.start, draft))

    def read(
        self,
        topic: str,
        *,
        partition: int | None = None,
        start: StartLike = "earliest",
        key: Data = None,
        last: int | None = None,
        limit: int | None = None,
        follow: bool = False,
        consistency: ConsistencyName = "linearizable",
    ) -> AsyncReader:
        """The records up to the current end, or with `follow`, without end. Each partition's come in order.

        The positions are fixed in the background. Enter the reader with `async with` to wait for that.
        """
        selection = select(topic, partition, start, key, last, limit, follow, consistency)
        return AsyncReader(self._core.scheduler, self._core.prefetch(selection))

    def producer(self, topic: str) -> AsyncProducer:
        """For many records: it batches and pipelines them. Those without a key stay on one partition, in order."""
        return AsyncProducer(self._core, topic_name(topic))

    def consumer(
        self,
        topic: str,
        *,
        group: str,
        follow: bool = True,
        auto_commit: bool = True,
        session_timeout: float = 10,
        skip_expired: bool = False,
    ) -> AsyncConsumer:
        """Join a group, whose members share the topic's partitions and go on from its saved positions.

        A member that is silent for `session_timeout` seconds loses its partitions. `skip_expired` passes over records
        that retention deleted before the group came to them, where otherwise PositionOutOfRange is raised.
        """
        terms = terms_of(topic, group, follow, auto_commit, session_timeout, skip_expired)
        return AsyncConsumer(self._core, terms)

    async def groups(self) -> list[Group]:
        return await admin.list_groups(self._core.router)

    async def describe_group(self, name: str) -> GroupStatus:
        """A group's members, and its position and lag on each partition."""
        return await admin.describe_group(self._core.router, name)

    async def reset_group(self, name: str, topic: str, *, to: StartLike, partition: int | None = None) -> None:
        """Set where a group without members goes on from, making it if need be. `to` is like a read's `start`."""
        await self._core.reset_group(name, topic, to, partition)

    async def delete_group(self, name: str) -> None:
        """Forget a group and its positions. It must have no members."""
        await admin.delete_group(self._core.router, name)

    async def _host(self, ready: anyio.Event) -> None:
        """The client's tasks end only when it is left, so that a consumer that is cancelled can still commit."""
        async with anyio.create_task_group() as tasks:
            tasks.cancel_scope.shield = True
            if not self._leaving:
                self._entered = Core(tasks, self._seeds, self._timeout_s, self._surroundings)
            ready.set()

    async def _request(self, request: Request) -> Reply:
        """Send one request with the usual retries. A final failure is raised as its error."""
        [reply] = await ask_all(self._core.router, [request], self._core.scheduler.new_deadline())
        return reply

    @property
    def _core(self) -> Core:
        if self._entered is None:
            raise RuntimeError("enter the client first: `async with AsyncClient(...) as client`")
        self._entered.scheduler.check_not_forked()
        return self._entered
