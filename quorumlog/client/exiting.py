"""The end of the process: open clients deliver their records, and a loss shows on stderr and in the exit status."""

import atexit
import math
import os
import signal
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, NoReturn

from quorumlog.client.routing.scheduler import HURRY_S
from quorumlog.client.writing.deliveries import Deliveries

LOSS_STATUS = 120  # what Python exits with when it cannot flush its own buffers

WindUp = Callable[[float], None]  # closes a client's producers and consumers, waiting up to so many seconds


class _Process:
    def __init__(self) -> None:
        self.clients: dict[Deliveries, WindUp] = {}
        self.lost = False
        self.last_hook: Callable[[], object] = lambda: None  # a weak reference, once there is one

    def wind_up(self, max_wait_s: float) -> None:
        clients = self.clients.copy()
        with suppress(KeyboardInterrupt):
            for deliveries, wind_up in clients.items():
                deliveries.exiting = True
                with suppress(RuntimeError):  # it has closed, or its event loop cannot run
                    wind_up(max_wait_s)
        for deliveries in clients:
            for delivery in deliveries.untold():
                delivery.told = self.lost = True
                with suppress(OSError, ValueError):  # stderr is closed
                    print(f"quorumlog: {delivery.loss()}", file=sys.stderr, flush=True)


@cache
def _process(pid: int) -> _Process:
    """A forked child keeps its parent's too. Collecting those event loops would unregister the parent's sockets."""
    return _Process()


def watch(deliveries: Deliveries, wind_up: WindUp) -> None:
    process = _process(os.getpid())
    process.clients[deliveries] = wind_up
    if process.last_hook() is None:
        atexit.register(hook := _LastHook())
        process.last_hook = weakref.ref(hook)


def unwatch(deliveries: Deliveries) -> None:
    """For a client that has ended. One with a loss to report stays."""
    if not deliveries.untold():
        _process(os.getpid()).clients.pop(deliveries, None)


def when_dropped(owner: object, callback: Callable[..., object], *args: object) -> None:
    """Not at exit, where one of the program's own hooks may still need the owner."""
    weakref.finalize(owner, callback, *args).atexit = False


class _LastHook:
    """Python lets go of its atexit hooks once it has called them all, so `__del__` comes after the program's own.

    That holds in whatever order they were registered, and also for a hook that is registered by another.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        if self._pid == os.getpid():
            process = _process(self._pid)
            process.wind_up(HURRY_S if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) else math.inf)
            if process.lost:
                sys.stderr = _Unflushable(sys.stderr)


class _Unflushable:
    """The one way left to change the exit status that still lets Python close the program's files."""

    closed = False

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> NoReturn:
        self._stream.flush()
        raise OSError("records were lost")


@cache
def cover_os_exit() -> None:
    """Workers of multiprocessing, Celery, RQ and socketserver leave by `os._exit`, which runs no hook of any kind."""
    os._exit = partial(_exit, os._exit)


def _exit(real_exit: Callable[[int], NoReturn], status: int) -> NoReturn:
    process = _process(os.getpid())
    try:
        process.wind_up(HURRY_S if status else math.inf)
    finally:
        real_exit(status or (LOSS_STATUS if process.lost else 0))


def cover_termination() -> None:
    """multiprocessing ends a daemon process by SIGTERM when all is well, as at the end of `with Pool()`."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.current_process().daemon:
        with suppress(ValueError):  # only the main thread may
            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                signal.signal(signal.SIGTERM, _terminate)


def _terminate(number: int, _: object) -> None:
    try:
        _process(os.getpid()).wind_up(HURRY_S)
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
