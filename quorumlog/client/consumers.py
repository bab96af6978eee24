"""What `consumer` returns: a blocking and an async wrapper around a `GroupMember` and its `ConsumerBuffer`."""

import math
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Self

import anyio

from quorumlog.client.groups.buffer import ConsumerBuffer
from quorumlog.client.groups.config import ConsumerConfig
from quorumlog.client.groups.member import GroupMember
from quorumlog.client.routing.scheduler import GRACE_S
from quorumlog.protocol.records import Record

from .arguments import number, seconds_between
from .core import Core
from .exiting import when_dropped
from .loop_thread import Background, LoopThread
from .producers import interrupts
from .readers import AsyncCalls

_YIELD_INTERVAL_S = 0.001  # an async consumer with records ready lets other tasks run this often


class Consumer:
    """A member of a group, and an iterator of the records of its partitions, for one thread at a time.

    A record is done once the next is asked for. Leaving `with`, or `close`, commits what is done and leaves the group.
    """

    def __init__(self, background: Background, member: GroupMember) -> None:
        self._background = background  # keeps the thread alive if the program drops the client
        self._thread = thread = background.thread()
        self._scheduler = thread.core.scheduler
        self._member = member
        self._buffer = ConsumerBuffer(member, thread.post, thread.core.scheduler.now)
        when_dropped(self, thread.post, member.close)

    def __iter__(self) -> Iterator[Record]:
        """A new loop begins with the record at which the last one was left, unless that has been committed."""
        self._buffer.rewind()
        return iter(self.__next__, None)

    def __next__(self) -> Record:
        try:
            if not self._scheduler.forked and (record := self._buffer.step()) is not None:
                return record
            if records := self._take(1, 0):
                return records[0]
        except BaseException:  # Ctrl-C may have come between handing a record out and returning it
            self._buffer.rewind()
            raise
        raise StopIteration

    def batches(self, max_records: int = 500, max_wait: float = 0) -> Iterator[list[Record]]:
        """The same records in lists, none empty. A list waits up to `max_wait` seconds to fill."""
        limits = _limits(max_records, max_wait)
        self._buffer.rewind()
        return iter(partial(self._take, *limits), [])

    def commit(self, record: Record | None = None) -> None:
        """Save the group's place: after all that has been handed out, or after `record` on its partition."""
        self._thread.wait_for(self._buffer.commit(record))

    def source(self, record: Record, output: int = 0) -> str:
        """The `source` for an append that this record causes, whose `sequence` is the record's position.

        If one record causes several appends, number them with `output`.
        """
        return self._buffer.source(record, output)

    def stop(self) -> None:
        """End the iteration when the next record is asked for. Any thread or signal handler may call this."""
        self._member.fetcher.halted = True
        self._thread.post(self._member.fetcher.wake)

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _close_member(self._thread, self._member, error)

    def _take(self, max_records: int, max_wait_s: float) -> list[Record]:
        self._thread.check_not_forked()
        try:
            self._buffer.finish()
            while (records := self._buffer.take(max_records, max_wait_s)) is None:
                self._wait()
            return records
        except BaseException:
            self._buffer.rewind()
            raise

    def _wait(self) -> None:
        try:
            self._thread.wait_for(self._buffer.more())
        except RuntimeError:
            if not self._member.fetcher.halted:  # if halted, another thread closed it and then its client
                raise


def _close_member(thread: LoopThread, member: GroupMember, error: BaseException | None) -> None:
    """`error` is what the user's block ended with. It is never hidden by a failure of the last commit."""

    def wait(max_wait_s: float) -> None:
        try:
            thread.wait_for(partial(member.closed, max_wait_s))
        except RuntimeError:
            if not member.left:  # if it has left, another thread closed it and then its client
                raise

    if thread.forked or member.left:
        return
    try:
        if not interrupts(error):
            wait(math.inf)
    finally:
        wait(GRACE_S)
    if error is None:
        raise_last_commit_error([member])


def raise_last_commit_error(members: list[GroupMember]) -> None:
    for member in members:
        if member.last_commit_error:
            raise member.last_commit_error


class AsyncConsumer:
    """A member of a group, and an async iterator of the records of its partitions. Use it in `async with`.

    A record is done once the next is asked for. Leaving commits what is done and leaves the group.
    """

    def __init__(self, core: Core, config: ConsumerConfig) -> None:
        self._core = core
        self._config = config
        self._now = core.scheduler.now
        self._member: GroupMember | None = None
        self._buffer: ConsumerBuffer | None = None
        self._stopped = False
        self._yield_at_s = 0.0

    def __aiter__(self) -> AsyncIterator[Record]:
        """A new loop begins with the record at which the last one was left, unless that has been committed."""
        self._opened().rewind()
        return AsyncCalls(self.__anext__)

    async def __anext__(self) -> Record:
        buffer = self._opened()
        if self._now() < self._yield_at_s and (record := buffer.step()) is not None:
            return record
        return (await self._take(1, 0))[0]

    def batches(self, max_records: int = 500, max_wait: float = 0) -> AsyncIterator[list[Record]]:
        """The same records in lists, none empty. A list waits up to `max_wait` seconds to fill."""
        limits = _limits(max_records, max_wait)
        self._opened().rewind()
        return AsyncCalls(partial(self._take, *limits))

    async def commit(self, record: Record | None = None) -> None:
        """Save the group's place: after all that has been handed out, or after `record` on its partition."""
        await self._core.scheduler.wait_for(self._opened().commit(record))

    def source(self, record: Record, output: int = 0) -> str:
        """The `source` for an append that this record causes, whose `sequence` is the record's position.

        If one record causes several appends, number them with `output`.
        """
        return self._opened().source(record, output)

    def stop(self) -> None:
        """End the iteration when the next record is asked for. Any task, thread or signal handler may call this."""
        self._stopped = True
        if self._member:
            self._member.fetcher.halted = True
            self._core.scheduler.soon_from_anywhere(self._member.fetcher.wake)

    async def __aenter__(self) -> Self:
        if self._member:
            raise RuntimeError("a consumer is entered once; ask the client for another")
        self._core.scheduler.check_not_forked()
        self._member = self._core.new_member(await self._core.locate_for(self._config), self._config)
        self._buffer = ConsumerBuffer(self._member, lambda callback: callback(), self._now)
        if self._stopped:
            self.stop()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        member, scheduler = self._member, self._core.scheduler
        assert member
        try:
            if not interrupts(error) and not scheduler.closed:
                await scheduler.wait_for(partial(member.closed, math.inf))
        finally:
            if not member.left and not scheduler.closed:
                with anyio.CancelScope(shield=True):
                    await scheduler.wait_for(partial(member.closed, GRACE_S))
        if error is None and member.last_commit_error:
            raise member.last_commit_error

    async def _take(self, max_records: int, max_wait_s: float) -> list[Record]:
        """Every wait comes before the records are taken, so cancellation loses none."""
        buffer = self._opened()
        buffer.finish()
        if self._now() >= self._yield_at_s:
            await anyio.lowlevel.checkpoint()
            self._yield_at_s = self._now() + _YIELD_INTERVAL_S
        assert self._member
        self._member.stalls.check()  # the handler may have blocked the loop
        while (records := buffer.take(max_records, max_wait_s)) is None:
            await self._core.scheduler.wait_for(buffer.more())
        if not records:
            raise StopAsyncIteration
        return records

    def _opened(self) -> ConsumerBuffer:
        if self._buffer is None:
            raise RuntimeError("enter the consumer first: `async with client.consumer(topic, group=...) as consumer`")
        self._core.scheduler.check_not_forked()
        return self._buffer


def _limits(max_records: int, max_wait: float) -> tuple[int, float]:
    return number("max_records", max_records, 1), seconds_between("max_wait", max_wait, 0, math.inf)
