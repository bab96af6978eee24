"""What `consumer` returns: one class for blocking code and one for async code, over the same member and buffer."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from types import TracebackType
from typing import Generic, Self, TypeVar

import anyio

from quorumlog.client.groups.buffer import ConsumerBuffer
from quorumlog.client.groups.member import GroupMember
from quorumlog.client.groups.terms import Terms
from quorumlog.client.routing.scheduler import HURRY_S
from quorumlog.protocol.records import Record

from .arguments import number, seconds_between
from .core import Core
from .exiting import when_dropped
from .loop_thread import Background, LoopThread
from .producers import interrupts

T = TypeVar("T")

_TURN_S = 0.001  # how long records that are already here may keep the event loop from everything else


class Consumer:
    """A member of a group, and an iterator of the records of its partitions, for one thread at a time.

    A record is done once the next is asked for. Leaving `with`, or `close`, commits what is done and leaves the group.
    """

    def __init__(self, background: Background, member: GroupMember) -> None:
        self._background = background  # which keeps the thread, should the client be dropped
        self._thread = thread = background.thread()
        self._scheduler = thread.core.scheduler
        self._member = member
        self._buffer = ConsumerBuffer(member, thread.post, thread.core.scheduler.now)
        when_dropped(self, thread.post, member.close)

    def __iter__(self) -> Iterator[Record]:
        """A new loop begins with the record at which the last one was left, unless that has been committed."""
        self._buffer.give_back()
        return iter(self.__next__, None)

    def __next__(self) -> Record:
        try:
            if not self._scheduler.forked and (record := self._buffer.step()) is not None:
                return record
            if records := self._take(1, 0):
                return records[0]
        except BaseException:  # Ctrl-C may have come between handing a record out and returning it
            self._buffer.give_back()
            raise
        raise StopIteration

    def batches(self, max_records: int = 500, max_wait: float = 0) -> Iterator[list[Record]]:
        """The same records in lists, none empty. A list waits up to `max_wait` seconds to fill."""
        limits = _limits(max_records, max_wait)
        self._buffer.give_back()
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
        self._member.feed.halted = True
        self._thread.post(self._member.feed.wake)

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        _close_member(self._thread, self._member, error)

    def _take(self, max_records: int, max_wait_s: float) -> list[Record]:
        self._thread.check_not_forked()
        try:
            self._buffer.finish()
            while (records := self._buffer.take(max_records, max_wait_s)) is None:
                self._wait()
            return records
        except BaseException:
            self._buffer.give_back()
            raise

    def _wait(self) -> None:
        try:
            self._thread.wait_for(self._buffer.more())
        except RuntimeError:
            if not self._member.feed.halted:  # or else another thread has closed this consumer, and then its client
                raise


def _close_member(thread: LoopThread, member: GroupMember, error: BaseException | None) -> None:
    """`error` is what the user's block ended with. It is never hidden by a failure of the last commit."""

    def wait(max_wait_s: float) -> None:
        try:
            thread.wait_for(partial(member.closed, max_wait_s))
        except RuntimeError:
            if not member.left:  # or else another thread has closed it, and then its client
                raise

    if thread.forked or member.left:
        return
    try:
        if not interrupts(error):
            wait(math.inf)
    finally:
        wait(HURRY_S)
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

    def __init__(self, core: Core, terms: Terms) -> None:
        self._core = core
        self._terms = terms
        self._now = core.scheduler.now
        self._member: GroupMember | None = None
        self._buffer: ConsumerBuffer | None = None
        self._stopped = False
        self._turn_ends_s = 0.0

    def __aiter__(self) -> AsyncIterator[Record]:
        """A new loop begins with the record at which the last one was left, unless that has been committed."""
        self._opened().give_back()
        return _Calls(self.__anext__)

    async def __anext__(self) -> Record:
        buffer = self._opened()
        if self._now() < self._turn_ends_s and (record := buffer.step()) is not None:
            return record
        return (await self._take(1, 0))[0]

    def batches(self, max_records: int = 500, max_wait: float = 0) -> AsyncIterator[list[Record]]:
        """The same records in lists, none empty. A list waits up to `max_wait` seconds to fill."""
        limits = _limits(max_records, max_wait)
        self._opened().give_back()
        return _Calls(partial(self._take, *limits))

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
            self._member.feed.halted = True
            self._core.scheduler.soon_from_anywhere(self._member.feed.wake)

    async def __aenter__(self) -> Self:
        if self._member:
            raise RuntimeError("a consumer is entered once; ask the client for another")
        self._core.scheduler.check_not_forked()
        self._member = self._core.new_member(await self._core.locate_for(self._terms), self._terms)
        self._buffer = ConsumerBuffer(self._member, lambda callback: callback(), self._now)
        if self._stopped:
            self.stop()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        member, scheduler = self._member, self._core.scheduler
        assert member
        try:
            if not interrupts(error) and not scheduler.closed:
                await scheduler.wait_for(partial(member.closed, math.inf))
        finally:
            if not member.left and not scheduler.closed:
                with anyio.CancelScope(shield=True):
                    await scheduler.wait_for(partial(member.closed, HURRY_S))
        if error is None and member.last_commit_error:
            raise member.last_commit_error

    async def _take(self, max_records: int, max_wait_s: float) -> list[Record]:
        """Every wait comes before the records are taken, so cancellation loses none."""
        buffer = self._opened()
        buffer.finish()
        if self._now() >= self._turn_ends_s:
            await anyio.lowlevel.checkpoint()
            self._turn_ends_s = self._now() + _TURN_S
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


class _Calls(Generic[T]):
    def __init__(self, call: Callable[[], Awaitable[T]]) -> None:
        self._call = call

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[T]:
        return self._call()


def _limits(max_records: int, max_wait: float) -> tuple[int, float]:
    return number("max_records", max_records, 1), seconds_between("max_wait", max_wait, 0, math.inf)
