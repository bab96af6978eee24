"""Starting real threads and waiting for them, also where gevent or eventlet has patched the standard library.

A client's event loop cannot be a greenlet. It would count as the running asyncio loop of the whole program, stand still
while another greenlet computes, and go on sending the parent's records in a forked child.
"""

import os
import socket
import sys
import threading
from _queue import SimpleQueue  # `queue.SimpleQueue` gets patched
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, Protocol, TypeVar

import anyio
import outcome

T = TypeVar("T")
_Callback = Callable[[], None]


class Mailbox(Protocol):
    """Carries one result between threads. Any thread may `put`, and the thread that made it waits in `get`, once."""

    def put(self, item: Any, /) -> None: ...

    def get(self) -> Any: ...


class _Gevent:
    """What this module needs of gevent. The hub is the greenlet that runs a thread's event loop."""

    def __init__(self) -> None:
        self._gevent = sys.modules["gevent"]
        self.original = self._gevent.monkey.get_original
        self.new_queue = import_module("gevent.queue").Queue

    def in_hub(self) -> bool:
        return self._gevent.getcurrent() is self._gevent.get_hub()

    def listen(self, descriptor: int, callback: _Callback) -> _Callback:
        watcher = self._gevent.get_hub().loop.io(descriptor, 1)
        watcher.start(callback)
        stop: _Callback = watcher.close
        return stop

    def end_hub(self) -> None:
        self._gevent.get_hub().destroy(destroy_loop=True)


class _Eventlet:
    """The same for eventlet."""

    def __init__(self) -> None:
        self._eventlet = sys.modules["eventlet"]
        self._hub = self._eventlet.hubs.get_hub
        self.new_queue = self._eventlet.queue.LightQueue

    def original(self, module: str, name: str) -> Any:
        return getattr(self._eventlet.patcher.original(module), name)

    def in_hub(self) -> bool:
        return self._eventlet.getcurrent() is self._hub().greenlet

    def listen(self, descriptor: int, callback: _Callback) -> _Callback:
        hub = self._hub()
        return partial(hub.remove, hub.add(hub.READ, descriptor, lambda _: callback(), lambda _: None, lambda: None))

    def end_hub(self) -> None:
        hub = self._hub()
        if hub.running:
            hub.abort(wait=True)
        with suppress(AttributeError):  # only the hub that uses epoll has this
            hub.poll.close()


def _green() -> _Gevent | _Eventlet | None:
    """The library that has patched this process, if any. Never cached: a server may patch after importing us."""
    if (monkey := sys.modules.get("gevent.monkey")) and getattr(monkey, "saved", None):
        return _Gevent()
    if (patcher := sys.modules.get("eventlet.patcher")) and getattr(patcher, "already_patched", None):
        return _Eventlet()
    return None


def start_thread(target: _Callback, name: str) -> threading.Thread | None:
    """Start a real daemon thread. Returns None if `threading` is patched. Python 3.12 raises RuntimeError at exit."""
    if green := _green():
        green.original("_thread", "start_new_thread")(_run_and_end_hub, (green, target))
        return None
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread


def _run_and_end_hub(green: _Gevent | _Eventlet, target: _Callback) -> None:
    try:
        target()
    finally:
        green.end_hub()  # patched sockets have made one for this thread, and it holds file descriptors


def loop_entry() -> Callable[..., object]:
    """A function that schedules a callback on the running event loop from any thread. anyio's own would block."""
    loop: Any = anyio.lowlevel.current_token().native_token
    enter: Callable[..., object] = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
    return enter


async def in_thread(call: Callable[[], T]) -> T:
    """Make a blocking call on a new thread. Unlike the event loop's pool of threads, this works in an atexit hook."""
    outcomes: list[outcome.Outcome[T]] = []
    returned, enter_loop = anyio.Event(), loop_entry()

    def run() -> None:
        outcomes.append(outcome.capture(call))
        with suppress(RuntimeError):  # the loop has ended
            enter_loop(returned.set)

    try:
        start_thread(run, "quorumlog call")
    except RuntimeError:
        run()
    await returned.wait()
    return outcomes[0].unwrap()


def new_mailbox() -> Mailbox:
    """One that lets other greenlets run during `get`. In the hub, as in a signal handler, it has to block instead."""
    if (green := _green()) is None or green.in_hub():
        return SimpleQueue()
    key = os.getpid(), green.original("_thread", "get_ident")()
    if key not in _RELAYS:
        _RELAYS[key] = _HubCallbacks()
    return _GreenMailbox(_RELAYS[key], green)


class _HubCallbacks:
    """Runs other threads' callbacks in one thread's hub. The hub listens only while some greenlet waits."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._receiver, self._sender = socket.socketpair()
        self._receiver.setblocking(False)
        self._sender.setblocking(False)
        self._due: deque[_Callback] = deque()
        self._waiting = 0
        self._stop_listening: _Callback | None = None

    def post(self, callback: _Callback) -> None:
        self._due.append(callback)
        with suppress(BlockingIOError):  # the hub has wake-ups enough
            self._sender.send(b"\0")

    def wait(self, green: _Gevent | _Eventlet, get: Callable[[], T]) -> T:
        self._waiting += 1
        try:
            self._stop_listening = self._stop_listening or green.listen(self._receiver.fileno(), self._run_due)
            return get()
        finally:
            self._waiting -= 1
            if not self._waiting:
                self._stop()

    def _run_due(self) -> None:
        if os.getpid() != self._pid:  # greenlets outlive a fork, and these wake-ups are the parent's
            self._stop()
            return
        with suppress(BlockingIOError):
            self._receiver.recv(4096)
        while self._due:
            self._due.popleft()()

    def _stop(self) -> None:
        stop, self._stop_listening = self._stop_listening, None
        if stop:
            stop()


class _GreenMailbox:
    """A green queue is not thread-safe, so `put` has the waiting thread's own hub do the work."""

    def __init__(self, relay: _HubCallbacks, green: _Gevent | _Eventlet) -> None:
        self._relay = relay
        self._green = green
        self._queue = green.new_queue()

    def put(self, item: Any, /) -> None:
        self._relay.post(partial(self._queue.put, item))

    def get(self) -> Any:
        return self._relay.wait(self._green, self._queue.get)


_RELAYS: dict[tuple[int, int], _HubCallbacks] = {}  # by process and thread
