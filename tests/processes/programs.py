"""Programs that need a process of their own: `programs.py NAME FLAVOUR SERVER TOPIC GROUP`. The topic holds a, b, c."""

import asyncio
import os
import signal
import sys
import threading
import warnings
from contextlib import suppress
from functools import partial

import trio

from quorumlog import AsyncClient, Client

name, flavour, server, topic, group = sys.argv[1:]


def interrupted():
    with Client(server) as log, log.producer(topic), log.consumer(topic, group=group) as consumer:
        for record in consumer:
            if record.value == b"c":
                print("waiting", flush=True)
                list(log.read(topic, follow=True))


async def interrupted_async():
    async with AsyncClient(server) as log, log.producer(topic), log.consumer(topic, group=group) as consumer:
        async for record in consumer:
            if record.value == b"c":
                print("waiting", flush=True)
                [_ async for _ in log.read(topic, follow=True)]


def forking():
    with (
        Client(server) as log,
        log.producer(topic) as producer,
        log.read(topic, start="latest", follow=True) as reader,
        log.consumer(topic, group=group) as consumer,
    ):
        next(consumer)
        use_in_a_child(log, producer, reader, consumer, next, lambda call: call())
        producer.send("parent")
        assert [next(reader).value for _ in range(2)] == [b"new client", b"parent"]
        assert next(consumer).value == b"b"
        consumer.commit()


async def forking_async():
    async with (
        AsyncClient(server) as log,
        log.producer(topic) as producer,
        log.read(topic, start="latest", follow=True) as reader,
        log.consumer(topic, group=group) as consumer,
    ):
        await anext(consumer)
        use_in_a_child(log, producer, reader, consumer, anext, lambda call: call().send(None))
        await producer.send("parent")
        assert [(await anext(reader)).value for _ in range(2)] == [b"new client", b"parent"]
        assert (await anext(consumer)).value == b"b"
        await consumer.commit()


def use_in_a_child(log, producer, reader, consumer, take, begin):
    """Prints how each call fails. A coroutine is only begun, since it must fail before its first wait."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking beside threads
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            return
    calls = [partial(take, reader), partial(take, consumer), consumer.commit]
    if flavour != "blocking":  # a blocking client and its producers work in a child
        calls += [log.topics, partial(log.append, topic, "child"), partial(producer.send, "child")]
    for call in calls:
        try:
            print("no error:", begin(call), flush=True)
        except Exception as error:
            print(error, flush=True)
    with suppress(StopIteration):  # which is how a coroutine ends
        begin(reader.close if flavour == "blocking" else reader.aclose)
    consumer.stop()
    with Client(server) as own:
        own.append(topic, "new client")
    os._exit(0)  # as multiprocessing ends a child


signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    if flavour == "blocking":
        globals()[name]()
    elif flavour == "asyncio":
        asyncio.run(globals()[f"{name}_async"]())
    else:
        trio.run(globals()[f"{name}_async"])
except KeyboardInterrupt:
    print("interrupted, with threads", [thread.name for thread in threading.enumerate()])
