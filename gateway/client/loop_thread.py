"""The background thread on which a blocking client's core runs, and the ways onto it."""

import asyncio
import contextvars
import os
import threading
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from .core import Core
from .outbox import Outbox
from .scheduler import CLOSED, Callback, Done, Start

T = TypeVar("T")


class _Running:
    """What the thread holds. It does not refer to its LoopThread, so dropping the last user of that ends the thread."""

    def __init__(self, make_core: Callable[[TaskGroup], Core]) -> None:
        self.ended = False
        self.callers: dict[SimpleQueue[Any], None] = {}
        started: SimpleQueue[Exception | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._run, args=(make_core, started), name="quorumlog", daemon=True)
        self.thread.start()
        if error := started.get():
            raise error

    def post(self, callback: Callable[..., None], *args: object) -> None:
        if not self.core.scheduler.forked:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(callback, *args, context=self._context)

    def stop(self) -> None:
        self.post(self.core.scheduler.close)

    def _run(self, make_core: Callable[[TaskGroup], Core], started: SimpleQueue[Exception | None]) -> None:
        async def main() -> None:
            self._loop = asyncio.get_running_loop()
            self._context = contextvars.copy_context()  # by which anyio knows its event loop outside of a task
            async with anyio.create_task_group() as tasks:
                self.core = make_core(tasks)
                started.put(None)

        try:
            anyio.run(main)
        except Exception as error:
            started.put(error)
            raise
        finally:
            self.ended = True
            for caller in list(self.callers):
                caller.put(RuntimeError(CLOSED))


class LoopThread:
    def __init__(self, make_core: Callable[[TaskGroup], Core]) -> None:
        self._running = _Running(make_core)
        self.core = self._running.core
        self.post: Callable[[Callback], None] = self._running.post
        self.check_not_forked = self.core.scheduler.check_not_forked
        self.outboxes: weakref.WeakSet[Outbox] = weakref.WeakSet()
        weakref.finalize(self, self._running.stop)
        _THREADS.add(self)

    @property
    def forked(self) -> bool:
        return self.core.scheduler.forked

    def wait_for(self, start: Start[T]) -> T:
        """Carry out an operation on the loop. Ctrl-C gives it up."""
        self.check_not_forked()
        running = self._running
        outcomes: SimpleQueue[T | Exception] = SimpleQueue()
        ways_out: list[Callback] = []
        try:
            running.callers[outcomes] = None  # before the check: either we see the end, or the thread sees us
            if running.ended:
                raise RuntimeError(CLOSED)
            running.post(self._begin, start, outcomes.put, ways_out)
            outcome = outcomes.get()
        except BaseException:
            running.post(_give_up, ways_out)
            raise
        finally:
            running.callers.pop(outcomes, None)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def run(self, operation: Callable[..., Awaitable[T]], *args: object) -> T:
        def start(done: Done[T]) -> Callback:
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

    def close(self) -> None:
        if not self.forked:
            self._running.stop()
            self._running.thread.join()

    def _begin(self, start: Start[T], done: Done[T], ways_out: list[Callback]) -> None:
        try:
            self.core.scheduler.check_open()
            ways_out.append(start(done))
        except Exception as error:
            done(error)

    def _disown(self) -> None:
        for outbox in self.outboxes:
            outbox.lock = threading.Lock()  # a thread that did not come along may have held the old one
            outbox.limit_bytes = 0  # which sends `send` to `wait_for`


def _give_up(ways_out: list[Callback]) -> None:
    for give_up in ways_out:
        give_up()


def _disown_all() -> None:
    for thread in _THREADS:
        thread._disown()


_THREADS: weakref.WeakSet[LoopThread] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
