"""Watches all of a process's busy sockets from one task, and handles whatever is ready in one turn of the loop.

With a task for each socket, each read would register with the kernel again, and what it set off would wait for the next
turn. Here a request goes from its socket through Raft and out to the followers without a switch of tasks.
"""

import selectors
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import trio

from quorumlog.runtime.clock import Clock
from quorumlog.runtime.wakeup import Wakeup

from .sockets import SocketStream
from .stream import Bytes, Receiver

_STAY_S = 0.003


class Poller(trio.abc.Instrument):
    """Keep `run` going in a task. A socket's callback is called once in each turn for as long as it has bytes.

    Going back to trio between two turns costs about as much as a replica's step. So with `stays`, the poller waits for
    its sockets by itself for up to _STAY_S, as long as no task is ready to run and none is in a PolledStream's `send`
    or `receive`. Timers and whatever else trio waits for may then be that late.
    """

    def __init__(self, clock: Clock, *, stays: bool = False) -> None:
        self.waiting_tasks = 0  # in `send` or `receive`
        self._stays = stays
        self._ready_tasks: set[trio.lowlevel.Task] = set()
        self._clock = clock
        self._selector = selectors.DefaultSelector()
        self._from_threads: deque[Callable[[], object]] = deque()
        self._after_turn: list[Callable[[], object]] | None = None  # None between turns
        self._rung = False
        self._bell, self._bell_pull = socket.socketpair()
        self._bell.setblocking(False)
        self._bell_pull.setblocking(False)
        self._take_ring = partial(self._bell.recv, 1)
        self.watch(self._bell, self._answer_bell)

    def watch(self, watched: socket.socket, on_readable: Callable[[], None]) -> None:
        self._selector.register(watched, selectors.EVENT_READ, on_readable)

    def unwatch(self, watched: socket.socket) -> None:
        with suppress(KeyError, ValueError):
            self._selector.unregister(watched)

    def call_from_thread(self, callback: Callable[[], object]) -> None:
        """Have it called in the next turn. This is the only method for other threads."""
        self._from_threads.append(callback)
        if not self._rung:
            self._rung = True
            with suppress(OSError):  # the process is ending
                self._bell_pull.send(b"\0")

    def after_turn(self, callback: Callable[[], object]) -> None:
        """Call it once this turn has sent its frames. If the caller is another task, that is at once."""
        if self._after_turn is None:
            callback()
        else:
            self._after_turn.append(callback)

    async def run(self) -> None:
        descriptor, select, clock = self._selector.fileno(), self._selector.select, self._clock
        if self._stays:
            trio.lowlevel.add_instrument(self)
        while True:
            await trio.lowlevel.wait_readable(descriptor)
            until_s, ready = clock.now() + _STAY_S, select(0)
            while ready:
                self._after_turn = []
                clock.run_turn([key.data for key, _ in ready])
                last, self._after_turn = self._after_turn, None
                if last:
                    clock.run_turn(last)
                if not self._stays or self._ready_tasks or self.waiting_tasks or (left_s := until_s - clock.now()) <= 0:
                    break
                ready = select(left_s)

    def task_scheduled(self, task: trio.lowlevel.Task) -> None:
        self._ready_tasks.add(task)

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._ready_tasks.discard(task)

    def close(self) -> None:
        self._selector.close()
        self._bell.close()
        self._bell_pull.close()

    def _answer_bell(self) -> None:
        self.after_turn(self._take_ring)  # one byte, since another ring may have come by then
        self._rung = False  # before the callbacks are taken, so that one which comes too late for this turn rings again
        for _ in range(len(self._from_threads)):
            self._clock.call_soon(self._from_threads.popleft())


class PolledStream(SocketStream):
    """A SocketStream that pushes from the poller's task."""

    def __init__(self, connected: socket.socket, poller: Poller) -> None:
        super().__init__(connected)
        self._poller = poller

    async def send(self, data: Bytes, /) -> None:
        self._poller.waiting_tasks += 1
        try:
            await super().send(data)
        finally:
            self._poller.waiting_tasks -= 1

    async def receive(self, max_bytes: int, /) -> bytes:
        self._poller.waiting_tasks += 1
        try:
            return await super().receive(max_bytes)
        finally:
            self._poller.waiting_tasks -= 1

    async def push(self, receiver: Receiver, max_bytes: int, /) -> None:
        stopped = Wakeup()
        errors: list[Exception] = []

        def on_readable() -> None:
            nonlocal max_bytes
            try:
                if (data := self._try_receive(max_bytes)) is not None:
                    max_bytes = receiver(data)
            except Exception as error:  # it belongs to the task that waits here, and not to the poller's
                errors.append(error)
            if errors or not max_bytes:
                self._poller.unwatch(self._socket)
                stopped.notify()

        self._poller.watch(self._socket, on_readable)
        try:
            await stopped.wait()
        finally:
            self._poller.unwatch(self._socket)
        if errors:
            raise errors.pop()
