"""Runs one test, written with `await`, on the blocking client, under asyncio and under trio."""

import asyncio
import functools
import gc
import inspect
import threading

import psutil
import pytest
import trio

from quorumlog import AsyncClient, Client

from .support import MAX_WAIT_S

_OPENERS = {"read", "producer", "consumer", "batches"}
_NEVER_AWAITED = {"stop"}


class Awaitable:
    """A blocking object with the face of its async twin. Its coroutines block, and never suspend."""

    def __init__(self, blocking):
        self._blocking = blocking

    def __getattr__(self, name):
        member = getattr(self._blocking, name)
        if name in _OPENERS:
            return lambda *arguments, **options: Awaitable(member(*arguments, **options))
        if name in _NEVER_AWAITED or not callable(member):
            return member

        async def call(*arguments, **options):
            return member(*arguments, **options)

        return call

    async def __aenter__(self):
        return Awaitable(self._blocking.__enter__())

    async def __aexit__(self, *details):
        return self._blocking.__exit__(*details)

    def __aiter__(self):
        return Awaitable(iter(self._blocking))

    async def __anext__(self):
        try:
            return next(self._blocking)
        except StopIteration:
            raise StopAsyncIteration from None


def _run_blocking(address, body):
    with Client(address, timeout=MAX_WAIT_S) as log, pytest.raises(StopIteration):
        body(Awaitable(log)).send(None)


async def _main(address, body, tasks):
    before = set(tasks())
    async with AsyncClient(address, timeout=MAX_WAIT_S) as log:
        await body(log)
    assert set(tasks()) == before


def _trio_tasks(task=None):
    task = task or trio.lowlevel.current_root_task()
    return [task, *(it for each in task.child_nurseries for child in each.child_tasks for it in _trio_tasks(child))]


_RUNNERS = {
    "blocking": _run_blocking,
    "asyncio": lambda address, body: asyncio.run(_main(address, body, asyncio.all_tasks)),
    "trio": lambda address, body: trio.run(_main, address, body, _trio_tasks),
}


def in_every_flavour(test):
    """The test gets an open client as `log`, and fails if that leaves a thread, a task, a socket or a warning."""

    @functools.wraps(test)
    def run(flavour, shared_cluster, **fixtures):
        threads, connections = set(threading.enumerate()), _connections()
        _RUNNERS[flavour](shared_cluster.address, functools.partial(test, **fixtures))
        gc.collect(1)  # some warnings come only when their object is freed
        assert set(threading.enumerate()) <= threads
        assert _connections() <= connections

    names = ["flavour", "shared_cluster", *list(inspect.signature(test).parameters)[1:]]
    run.__signature__ = inspect.Signature([inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names])
    return pytest.mark.parametrize("flavour", _RUNNERS)(run)


def _connections():
    return {connection.laddr for connection in psutil.Process().net_connections("tcp")}
