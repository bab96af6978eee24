"""What `read` returns. These are objects and not generators, so that dropping one can end its fetches."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from itertools import chain
from typing import Generic, Self, TypeVar

import anyio

from quorumlog.client.reading.decoding import RecordDecoder
from quorumlog.client.reading.pending_reads import untrack_pending_read
from quorumlog.client.reading.prefetch import Prefetch
from quorumlog.client.routing.scheduler import Scheduler
from quorumlog.protocol.records import Record

from .exiting import when_dropped
from .loop_thread import Background

T = TypeVar("T")


class Reader:
    """An iterator of records, for one thread at a time. Any thread may `close` it, which ends the iteration."""

    def __init__(self, background: Background, prefetch: Prefetch) -> None:
        self._background = background  # keeps the thread alive if the program drops the client
        self._thread = thread = background.thread()
        self._prefetch = prefetch
        self._decoder = RecordDecoder(prefetch, thread.post)
        when_dropped(self, self._decoder.close)

    def __iter__(self) -> Iterator[Record]:
        # A `for` loop runs no Python code per record. It shares its place with `next` and with other loops.
        return chain.from_iterable(self._chunks())

    def __next__(self) -> Record:
        while (record := next(self._decoder.current, None)) is None:
            if not self._refill():
                raise StopIteration
        return record

    def batches(self) -> Iterator[list[Record]]:
        """The same records in lists, none empty, each of what has arrived so far."""
        return filter(None, map(list, self._chunks()))

    def close(self) -> None:
        self._decoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _chunks(self) -> Iterator[Iterator[Record]]:
        while self._refill():
            yield self._decoder.current

    def _refill(self) -> bool:
        while (filled := self._decoder.refill()) is None:
            self._thread.wait_for(self._prefetch.available)
        return filled


class AsyncReader:
    """An async iterator of records. `async with` waits until its first positions are fixed, and closes it after."""

    def __init__(self, scheduler: Scheduler, prefetch: Prefetch) -> None:
        self._scheduler = scheduler
        self._prefetch = prefetch
        self._decoder = RecordDecoder(prefetch, lambda callback: None if scheduler.forked else callback())
        when_dropped(self, _abandon, scheduler, prefetch)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Record:
        while (record := next(self._decoder.current, None)) is None:
            await self._refill()
        return record

    def batches(self) -> AsyncIterator[list[Record]]:
        """The same records in lists, none empty, each of what has arrived so far."""
        return AsyncCalls(self._next_batch)

    async def aclose(self) -> None:
        """It never waits, so it works in a task that is cancelled."""
        self._decoder.close()

    async def __aenter__(self) -> Self:
        untrack_pending_read(self._prefetch)  # the caller waits, so other tasks' appends need not
        try:
            await self._scheduler.wait_for(self._prefetch.opened)
            self._prefetch.check_opened()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _refill(self) -> None:
        self._scheduler.check_not_forked()
        if self._prefetch.slices:
            await anyio.lowlevel.checkpoint()  # fetching goes on only while this task lets it
        while (filled := self._decoder.refill()) is None:
            await self._scheduler.wait_for(self._prefetch.available)
        if not filled:
            raise StopAsyncIteration

    async def _next_batch(self) -> list[Record]:
        await self._refill()
        return self._decoder.take()


class AsyncCalls(Generic[T]):
    """An async iterator that awaits `call` for each item. Unlike an async generator, it needs no closing."""

    def __init__(self, call: Callable[[], Awaitable[T]]) -> None:
        self._call = call

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[T]:
        return self._call()


def _abandon(scheduler: Scheduler, prefetch: Prefetch) -> None:
    if not prefetch.over:
        scheduler.soon_from_anywhere(prefetch.stop)
