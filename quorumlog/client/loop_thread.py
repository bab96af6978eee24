"""The background thread that runs a blocking client's core, and how callers hand work to it."""

import asyncio
import contextvars
import math
import os
import sys
from _queue import SimpleQueue
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import anyio
import sniffio
from anyio.abc import TaskGroup

from quorumlog.client.routing.scheduler import CLOSED, FORKED, Callback, OnDone, Start, nothing
from quorumlog.runtime.threads import Mailbox, new_mailbox, start_thread

from . import exiting
from .core import Core

T = TypeVar("T")

MakeCore = Callable[[TaskGroup], Core]


class LoopThread:
    """An asyncio loop on its own thread, which runs one `Core`.

    Any thread may call these methods, and so may a signal handler that interrupts one of them. So they take no lock.
    """

    def __init__(self, make_core: MakeCore) -> None:
        self._pid = os.getpid()
        self._ended = False
        self._callers: dict[Mailbox, None] = {}
        self._new_mailbox = new_mailbox
        started: Mailbox = SimpleQueue()  # blocks other greenlets too, or each would start its own thread
        try:
            self._thread = start_thread(partial(self._run, make_core, started), "quorumlog")
        except RuntimeError:  # Python 3.12 starts no thread at exit
            self._thread, self._loop = None, asyncio.new_event_loop()
            self._new_mailbox = partial(_LoopMailbox, self._loop)
            started = self._new_mailbox()
            self._task = self._loop.create_task(self._main(make_core, started), context=contextvars.Context())
        if error := started.get():
            raise error

    @property
    def forked(self) -> bool:
        return self._pid != os.getpid()  # servers such as uWSGI fork without running Python's hooks

    def check_not_forked(self) -> None:
        if self.forked:
            raise RuntimeError(FORKED)

    def post(self, callback: Callable[..., object], *args: object) -> None:
        """Run a callback on the loop, without waiting for it."""
        if not self.forked:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(callback, *args, context=self._context)

    def wait_for(self, start: Start[T]) -> T:
        """Start an operation on the loop, and block until it finishes. Ctrl-C cancels it."""
        self.check_not_forked()
        if asyncio._get_running_loop() is self._loop:
            raise RuntimeError("a finalizer or log handler cannot wait for a client on the client's own thread")
        outcomes = self._new_mailbox()
        cancellers: list[Callback] = []
        try:
            self._callers[outcomes] = None  # before the check, so a loop that ends after it still wakes us
            if self._ended or sys.is_finalizing():  # finalizing has stopped the thread
                raise RuntimeError(CLOSED)
            self.post(self._begin, start, outcomes.put, cancellers)
            outcome: T | Exception = outcomes.get()
        except BaseException:
            self.post(_give_up, cancellers)
            raise
        finally:
            self._callers.pop(outcomes, None)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def run(self, operation: Callable[..., Awaitable[T]], *args: object) -> T:
        """Like `wait_for`, for a coroutine function."""

        def start(done: OnDone[T]) -> Callback:
            scope = anyio.CancelScope()

            async def task() -> None:
                with scope:
                    try:
                        done(await operation(*args))
                    except Exception as error:
                        done(error)

            self.core.scheduler.tasks.start_soon(task)
            return scope.cancel

        return self.wait_for(start)

    def drain(self, max_wait_s: float) -> None:
        with suppress(RuntimeError):  # it has closed
            self.run(self.core.drain, max_wait_s)

    def close(self) -> None:
        if asyncio._get_running_loop() is self._loop:  # the garbage collector has run a finalizer here
            self.close_unattended()
            return
        self.post(self.core.scheduler.close)
        with suppress(RuntimeError):  # the thread raises this in every waiting caller as it ends
            self.wait_for(lambda _: nothing)
        if self._thread and not sys.is_finalizing():
            self._thread.join()

    def close_unattended(self) -> None:
        """Drain and close in the background, for a client that the program dropped without closing it."""

        async def close() -> None:
            with suppress(RuntimeError):
                await self.core.drain(math.inf)
            self.core.scheduler.close()

        self.post(lambda: None if self.core.scheduler.closed else self.core.scheduler.tasks.start_soon(close))

    def _begin(self, start: Start[T], done: OnDone[T], cancellers: list[Callback]) -> None:
        try:
            self.core.scheduler.check_open()
            cancellers.append(start(done))
        except Exception as error:
            done(error)

    def _run(self, make_core: MakeCore, started: Mailbox) -> None:
        try:
            self._loop = asyncio.new_event_loop()
            try:
                self._loop.run_until_complete(self._main(make_core, started))
            finally:
                self._loop.close()
        except Exception as error:
            started.put(error)
            raise

    async def _main(self, make_core: MakeCore, started: Mailbox) -> None:
        sniffio.current_async_library_cvar.set("asyncio")
        self._context = contextvars.copy_context()  # lets anyio find its event loop in plain callbacks
        try:
            async with anyio.create_task_group() as tasks:
                self.core = make_core(tasks)
                exiting.watch(self.core.deliveries, self.drain)
                started.put(None)
            exiting.unwatch(self.core.deliveries)
        finally:
            self._ended = True
            for caller in list(self._callers):
                caller.put(RuntimeError(CLOSED))


class _LoopMailbox:
    """A mailbox for a loop that has no thread: whoever waits runs the loop meanwhile."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._items: list[Any] = []

    def put(self, item: Any, /) -> None:
        self._items.append(item)
        self._loop.stop()

    def get(self) -> Any:
        while not self._items:
            self._loop.run_forever()
        return self._items[0]


class Background:
    """Keeps one `LoopThread` for each process that uses a blocking client, since a fork copies no threads.

    The client and its producers, readers and consumers all refer to this. The thread ends when the last is dropped.
    """

    def __init__(self, make_core: MakeCore) -> None:
        self._make_core = make_core
        self._threads: dict[int, LoopThread] = {}  # by process
        self._closed = False

    def started(self) -> LoopThread | None:
        return self._threads.get(os.getpid())

    def thread(self) -> LoopThread:
        """It starts at the first call, so a server that makes a client and then forks has no thread to lose."""
        if thread := self.started():
            return thread
        if self._closed or sys.is_finalizing():
            raise RuntimeError(CLOSED)
        new = LoopThread(self._make_core)
        # Callers may race to here. A lock would deadlock a signal handler that interrupts its holder.
        if (thread := self._threads.setdefault(os.getpid(), new)) is new:
            exiting.when_dropped(self, new.close_unattended)
        else:
            new.close_unattended()
        return thread

    def close(self) -> None:
        self._closed = True
        if thread := self.started():
            thread.close()


def _give_up(cancellers: list[Callback]) -> None:
    for give_up in cancellers:
        give_up()
