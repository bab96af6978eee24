"""Producers, which batch and pipeline records: one for async code and one for blocking code, over the same outbox."""

import threading
from collections.abc import Callable
from types import TracebackType
from typing import Self

import anyio

from ...protocol.records import Data, Event
from .arguments import HeadersLike
from .core import Core
from .loop_thread import LoopThread
from .outbox import Outbox


class AsyncProducer:
    """Use it in `async with`. Leaving waits for every acknowledgement, or raises."""

    def __init__(self, core: Core, topic: str) -> None:
        self._core = core
        self._topic = topic
        self._outbox: Outbox | None = None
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
        if outbox is None or self._core.scheduler.forked:
            outbox = self._opened()
        while not outbox.add(value, key, partition, headers, timestamp):
            await self._core.scheduler.wait_for(outbox.room)
        # A turn of the loop costs as much as a hundred records, but nothing goes out without one.
        if outbox.added_ms != self._yielded_ms:
            self._yielded_ms = outbox.added_ms
            await anyio.lowlevel.checkpoint()

    async def flush(self) -> None:
        """Wait until every record sent so far is acknowledged."""
        await self._core.scheduler.wait_for(self._opened().flush)

    async def __aenter__(self) -> Self:
        if self._outbox:
            raise RuntimeError("a producer is entered once; ask the client for another")
        self._core.scheduler.check_not_forked()
        self._outbox = await self._core.open_outbox(self._topic, self._core.scheduler.soon)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._core.scheduler.forked:
            return
        outbox = self._opened()
        try:
            if not interrupts(error):
                await self._core.scheduler.wait_for(outbox.finish)
        finally:
            outbox.close()

    def _opened(self) -> Outbox:
        if self._outbox is None:
            raise RuntimeError("enter the producer first: `async with client.producer(topic) as producer`")
        self._core.scheduler.check_not_forked()
        return self._outbox


class Producer:
    """Leaving `with`, or `close`, waits for every acknowledgement or raises. Threads may share a producer."""

    def __init__(self, thread: LoopThread, outbox: Outbox, forget: Callable[["Producer"], object]) -> None:
        self._thread = thread
        self._outbox = outbox
        self._forget = forget
        self._closed = False
        self._closing = threading.RLock()  # a second closer waits for the first, unless it is a signal handler

    @property
    def acknowledged(self) -> int:
        """How many records are durable."""
        return self._outbox.acknowledged

    @property
    def skipped(self) -> int:
        """How many records the validator dropped."""
        return self._outbox.skipped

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
        outbox = self._outbox
        while True:
            with outbox.lock:
                if outbox.add(value, key, partition, headers, timestamp):
                    return
            self._thread.wait_for(outbox.room)

    def flush(self) -> None:
        """Wait until every record sent so far is acknowledged."""
        self._thread.wait_for(self._outbox.flush)

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._thread.forked:
            return
        with self._closing:
            if self._closed:
                return
            self._closed = True
            try:
                if not interrupts(error):
                    self._thread.wait_for(self._outbox.finish)
            finally:
                self._thread.post(self._outbox.close)
                self._forget(self)


def interrupts(error: BaseException | None) -> bool:
    """Ctrl-C and cancellation ask to stop now. After any other exception, what was sent is still delivered."""
    return error is not None and not isinstance(error, Exception | SystemExit | GeneratorExit)
