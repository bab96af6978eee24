"""Producers, which batch and pipeline records: one for async code and one for blocking code, over the same outbox."""

import math
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Self

import anyio
from msgspec import Struct

from quorumlog.client.reading.openings import OPENING, Circle, wait_for_openings
from quorumlog.client.routing.scheduler import HURRY_S, Callback, Done, Scheduler, Start
from quorumlog.client.writing.deliveries import Delivery, collect
from quorumlog.client.writing.outbox import Outbox
from quorumlog.protocol.records import Data, Event

from . import exiting
from .arguments import HeadersLike
from .core import Core
from .loop_thread import Background, LoopThread

PRODUCER_CLOSED = "the producer is closed"


class AsyncProducer:
    """Leaving `async with`, or `aclose`, waits for every acknowledgement or raises. Tasks may share a producer."""

    def __init__(self, core: Core, circle: Circle, topic: str) -> None:
        self._core = core
        self._circle = circle
        self._topic = topic
        self._delivery: Delivery | None = None
        self._outbox: Outbox | None = None
        self._opening = anyio.Lock(fast_acquire=True)  # first come, first served, which keeps the order of `send`
        self._closed = False
        self._yielded_ms = 0

    @property
    def acknowledged(self) -> int:
        """How many records are durable."""
        return self._outbox.acknowledged if self._outbox else 0

    @property
    def skipped(self) -> int:
        """How many records the validator dropped."""
        return self._outbox.skipped if self._outbox else 0

    async def send(
        self,
        value: Data | Event,
        *,
        key: Data = None,
        partition: int | None = None,
        headers: HeadersLike = (),
        timestamp: int | None = None,
    ) -> None:
        """Queue a record. This waits only while the buffer is full, and raises if an earlier batch has failed."""
        outbox = self._outbox
        if outbox is None or OPENING or self._core.scheduler.forked:
            outbox = await self._open()
        while not outbox.add(value, key, partition, headers, timestamp):
            await self._wait(outbox.room)
        # A turn of the loop costs as much as a hundred records, but nothing goes out without one.
        if outbox.added_ms != self._yielded_ms:
            self._yielded_ms = outbox.added_ms
            await anyio.lowlevel.checkpoint()

    async def flush(self) -> None:
        """Wait until every record sent so far is acknowledged."""
        await self._wait((await self._open()).flush)

    async def aclose(self) -> None:
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        if self._outbox:
            raise RuntimeError("a producer is entered once; ask the client for another")
        await self._open()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._closed = True
        delivery, scheduler = self._delivery, self._core.scheduler
        if delivery and not scheduler.forked:
            await close_async(
                scheduler,
                lambda max_wait_s: scheduler.wait_for(partial(delivery.closed, max_wait_s)),
                [delivery],
                error,
            )

    async def _open(self) -> Outbox:
        scheduler = self._core.scheduler
        scheduler.check_not_forked()
        async with self._opening:
            if self._outbox is None:
                if self._closed:
                    raise RuntimeError(PRODUCER_CLOSED)
                self._delivery = await self._core.open_delivery(self._topic, scheduler.soon)
                self._outbox = self._delivery.outbox
                exiting.when_dropped(self, scheduler.soon_from_anywhere, self._delivery.abandon)
                if self._closed:  # by another task, meanwhile
                    self._delivery.close()
            await wait_for_openings(scheduler, self._circle, self._topic)
        return self._outbox

    async def _wait(self, start: Start[None]) -> None:
        assert self._delivery
        with self._delivery.telling():
            await self._core.scheduler.wait_for(start)


class _ProducerParts(Struct, frozen=True):
    thread: LoopThread
    scheduler: Scheduler
    delivery: Delivery
    outbox: Outbox


class Producer:
    """Leaving `with`, or `close`, waits for every acknowledgement or raises. Threads may share a producer.

    In a forked child it starts empty, on the child's own connections.
    """

    def __init__(self, background: Background, topic: str) -> None:
        self._background = background
        self._topic = topic
        self._closed = False
        self._by_process: dict[int, _ProducerParts] = {}
        self._checked_ms = 0
        self._open()

    @property
    def acknowledged(self) -> int:
        """How many records are durable."""
        return 0 if self._opened.thread.forked else self._opened.outbox.acknowledged

    @property
    def skipped(self) -> int:
        """How many records the validator dropped."""
        return 0 if self._opened.thread.forked else self._opened.outbox.skipped

    def send(
        self,
        value: Data | Event,
        *,
        key: Data = None,
        partition: int | None = None,
        headers: HeadersLike = (),
        timestamp: int | None = None,
    ) -> None:
        """Queue a record. This blocks only while the buffer is full, and raises if an earlier batch has failed."""
        while True:
            opened = self._opened
            outbox = opened.outbox
            if opened.scheduler.forked:
                self._open()
            elif not outbox.add(value, key, partition, headers, timestamp):
                self._wait(Outbox.room)
            elif outbox.added_ms == self._checked_ms:
                return
            elif opened.thread.forked:  # by a server that runs no hooks; asking costs too much for each record
                self._open()
            else:
                self._checked_ms = outbox.added_ms
                return

    def flush(self) -> None:
        """Wait until every record sent so far is acknowledged."""
        self._wait(Outbox.flush)

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._closed = True
        thread, delivery = self._opened.thread, self._opened.delivery
        if not thread.forked:
            close_blocking(lambda max_wait_s: thread.wait_for(partial(delivery.closed, max_wait_s)), [delivery], error)

    def _open(self) -> None:
        if self._closed:
            raise RuntimeError(PRODUCER_CLOSED)
        thread = self._background.thread()
        delivery = thread.run(thread.core.open_delivery, self._topic, thread.post)
        exiting.when_dropped(self, thread.post, delivery.abandon)
        exiting.cover_os_exit()
        exiting.cover_termination()
        # A child's threads may race to here, and must all end up with the same outbox.
        opened = _ProducerParts(thread, thread.core.scheduler, delivery, delivery.outbox)
        self._opened = self._by_process.setdefault(os.getpid(), opened)

    def _wait(self, operation: Callable[[Outbox, Done[None]], Callback]) -> None:
        if self._opened.thread.forked:
            self._open()
        opened = self._opened
        with opened.delivery.telling():
            opened.thread.wait_for(partial(operation, opened.outbox))


def close_blocking(wait: Callable[[float], None], deliveries: list[Delivery], error: BaseException | None) -> None:
    """`wait` closes with so much timeout, and `error` is what the user's block ended with."""
    try:
        with suppress(RuntimeError):  # another caller has closed the client
            wait(HURRY_S if interrupts(error) else math.inf)
    except SystemExit:  # from a signal handler; the delivery goes on, and exit waits for it
        raise
    except BaseException:
        with suppress(RuntimeError):
            wait(0 if interrupts(error) else HURRY_S)
        collect(deliveries, interrupted=True)
        raise
    collect(deliveries, interrupted=interrupts(error))


async def close_async(
    scheduler: Scheduler,
    wait: Callable[[float], Awaitable[None]],
    deliveries: list[Delivery],
    error: BaseException | None,
) -> None:
    """The same as `close_blocking`."""
    interrupted = True
    try:
        if not interrupts(error):
            with suppress(RuntimeError):
                await wait(math.inf)
            interrupted = False
    finally:
        if interrupted and not scheduler.closed:
            with anyio.CancelScope(shield=True), suppress(RuntimeError):
                await wait(HURRY_S)
        collect(deliveries, interrupted=interrupted)


def interrupts(error: BaseException | None) -> bool:
    """Ctrl-C and cancellation ask to stop soon. After any other exception, closing takes as long as it needs."""
    return error is not None and not isinstance(error, Exception | SystemExit | GeneratorExit)
