"""Both clients over real sockets."""

import asyncio
import math
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from random import Random

import anyio
import pytest

from quorumlog import Ack, AsyncClient, Client, OutcomeUnknown, TopicNotFound, Unavailable
from quorumlog.client.routing import routes
from quorumlog.net.sockets import SocketStream
from quorumlog.protocol.limits import MAX_RECORD_BYTES
from quorumlog.protocol.requests import Append, CreateTopic

from .fake_cluster import lose_answer


def run_python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


def client_threads():
    return [thread for thread in threading.enumerate() if thread.name == "quorumlog"]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_async_client_round_trip(broker, backend):
    big = Random(0).randbytes(MAX_RECORD_BYTES)  # more than a socket takes at once
    broker.script(Append, lose_answer)

    async def main():
        async with AsyncClient(broker.address) as log:
            await log.append("t", b"first")
            async with log.producer("t") as producer:
                for value in (big, b"between", big):
                    await producer.send(value)
            async for _ in log.read("t", follow=True, start=3):
                break
            return [record.value async for record in log.read("t")]

    assert anyio.run(main, backend=backend) == [b"first", big, b"between", big]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_errors_leave_the_async_client_unwrapped(broker, backend):
    async def main():
        async with AsyncClient(broker.address) as log:
            await log.append("missing", b"a")

    with pytest.raises(TopicNotFound):
        anyio.run(main, backend=backend)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_lone_append_is_sent_at_once_and_those_beside_it_share_a_send(broker, backend, monkeypatch):
    def note(name):
        send = getattr(SocketStream, name)
        monkeypatch.setattr(SocketStream, name, lambda stream, data: sends.append(name) or send(stream, data))

    async def main():
        async with AsyncClient(broker.address) as log:
            await log.append("wide", b"a")
            sends.clear()
            async with anyio.create_task_group() as tasks:
                for _ in range(20):
                    tasks.start_soon(log.append, "wide", b"b")

    sends = []
    broker.create("wide", 20)
    monkeypatch.setattr(routes, "_REFRESH_S", math.inf)
    note("try_send")
    note("send")
    anyio.run(main, backend=backend)
    assert sends == ["try_send", "send"]


@pytest.mark.thorough
def test_loop_that_watches_no_sockets_will_do(broker):
    """As Windows's is. The program has its own process, since anyio then keeps a thread to watch them."""
    code = """
import asyncio, sys, quorumlog
asyncio.SelectorEventLoop.add_reader = asyncio.AbstractEventLoop.add_reader
asyncio.SelectorEventLoop.add_writer = asyncio.AbstractEventLoop.add_writer
with quorumlog.Client(sys.argv[1]) as log:
    print(log.append("t", b"a").position)
"""
    assert run_python(code, broker.address).stdout == "0\n"


def test_asyncio_timeouts_work_inside_and_around_the_client(broker):
    async def main():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as limit, AsyncClient(broker.address) as log:
                reader = log.read("t", follow=True)
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(anext(reader), 0.01)
                acks = await asyncio.gather(*(log.append("t", b"a") for _ in range(20)))
                limit.reschedule(0)
                await asyncio.Event().wait()
        return acks, len(asyncio.all_tasks())

    assert asyncio.run(main()) == ([Ack(0, n, 1) for n in range(20)], 1)


def test_blocking_client_round_trip(broker, monkeypatch):
    monkeypatch.setenv("QUORUMLOG_SERVER", broker.address.replace("127.0.0.1", "localhost"))
    monkeypatch.setattr(socket, "getaddrinfo", resolve_to_loopback(socket.getaddrinfo))
    with Client() as log:
        topic = log.create_topic("u")
        assert topic in log.topics() and log.status().cluster_id == broker.id
        assert log.alter_topic("u", retention_ms=3).retention_ms == 3
        log.transfer_leader("u", 0, to=1)
        assert log.append_batch("u", [b"a", b"b", b"c"]) == Ack(0, 0, 3)
        assert log.positions("u")[0].end == 3
        with log.read("u") as reader:
            assert next(reader).value == b"a"
            assert next(iter(reader)).value == b"b"
            assert [[record.value for record in records] for records in reader.batches()] == [[b"c"]]
            assert next(reader, None) is None
        log.delete_topic("u")
        for call in (log.read, log.producer):
            with pytest.raises(TopicNotFound):
                call("u")
    assert client_threads() == []
    with pytest.raises(RuntimeError, match="closed"):
        log.topics()


def resolve_to_loopback(resolve):
    """A name must lead to the test's own broker, and not to whatever has its port on another address."""
    return lambda host, *rest, **options: resolve("127.0.0.1", *rest, **options)


def test_threads_share_a_client_and_a_producer(broker):
    def work(worker):
        for n in range(5000):
            producer.send(b"%d %d" % (worker, n))
        producer.flush()
        return log.append("t", b"%d 5000" % worker)

    with Client(broker.address) as log, log.producer("t") as producer, ThreadPoolExecutor(4) as pool:
        acks = list(pool.map(work, range(4)))
        values = [record.value for record in log.read("t")]
    assert producer.acknowledged == 20_000
    for worker, ack in enumerate(acks):
        assert [value for value in values if value.startswith(b"%d " % worker)] == [
            b"%d %d" % (worker, n) for n in range(5001)
        ]
        assert values[ack.position] == b"%d 5000" % worker


def test_records_go_out_unflushed_and_close_delivers_the_rest(broker):
    log = Client(broker.address)
    producer = log.producer("t")
    producer.send(b"a")
    broker.wait_until(lambda: broker.log().end == 1)
    for _ in range(20_000):
        producer.send(bytes(1000))
    log.close()
    log.close()
    assert broker.log().end == 20_001
    with pytest.raises(RuntimeError, match="closed"):
        producer.send(b"late")


def test_breaking_out_of_a_follow_ends_its_fetch(broker):
    with Client(broker.address) as log:
        log.append("t", b"a")
        for _ in log.read("t", follow=True):
            broker.wait_until(lambda: broker.standing)
            break
        broker.wait_until(lambda: not broker.standing)


def test_another_thread_can_close_a_reader_or_the_client(broker):
    broker.hold(Append)
    with ThreadPoolExecutor(1) as pool, Client(broker.address) as log:
        reader = log.read("t", follow=True)
        reading = pool.submit(list, reader)
        broker.wait_until(lambda: broker.standing)
        reader.close()
        assert reading.result() == []
        appending = pool.submit(log.append, "t", b"a")
        broker.wait_until(lambda: broker.seen(Append))
    assert isinstance(appending.exception(), OutcomeUnknown)


def test_closing_the_client_tells_each_call_in_flight_what_is_known(broker):
    broker.hold(CreateTopic)
    broker.hold(Append)
    with ThreadPoolExecutor(3) as pool, pytest.raises(KeyboardInterrupt), Client(broker.address) as log:
        producer = log.producer("t")
        producer.send(b"a")
        creating = pool.submit(log.create_topic, "u")
        reading = pool.submit(list, log.read("t", follow=True))
        broker.wait_until(lambda: broker.seen(CreateTopic) and broker.seen(Append) and broker.standing)
        raise KeyboardInterrupt
    assert isinstance(creating.exception(), OutcomeUnknown)
    assert "the client is closed" in str(reading.exception())
    assert producer.acknowledged == 0 and client_threads() == []


def test_closing_the_client_waits_for_a_producer_that_another_thread_is_closing(broker):
    held = broker.hold(Append)
    log = Client(broker.address)
    producer = log.producer("t")
    with ThreadPoolExecutor(2) as pool:
        producer.send(b"a")
        broker.wait_until(lambda: held)
        closings = [pool.submit(producer.close), pool.submit(log.close)]
        early = wait(closings, timeout=0.1).done
        with broker.changed:
            broker.release(Append, held)
    assert not early and [closing.exception() for closing in closings] == [None, None]
    assert producer.acknowledged == 1


def test_dropped_client_ends_its_thread_once_its_reader_is_gone_too(broker):
    reader = Client(broker.address).read("t", follow=True)
    [thread] = client_threads()
    with Client(broker.address) as log:
        log.append("t", b"a")
    assert next(reader).value == b"a"
    del reader
    thread.join(60)
    assert not thread.is_alive()


def test_ctrl_c_leaves_the_client_usable(broker):
    broker.script(Append, lambda _: os.kill(int(broker.seen(Append)[0].envelope.newest_ms), signal.SIGINT))
    code = """
import os, signal, sys, quorumlog
signal.signal(signal.SIGINT, signal.default_int_handler)
with quorumlog.Client(sys.argv[1]) as log:
    try:
        log.append("t", b"unanswered", timestamp=os.getpid())
    except KeyboardInterrupt:
        print(log.append("t", b"next").position)
"""
    assert run_python(code, broker.address).stdout == "0\n"


def test_fork_with_calls_in_flight_disturbs_none_of_them(broker):
    code = """
import gc, os, sys, quorumlog
log = quorumlog.Client(sys.argv[1])
reader, producer = log.read("t", follow=True), log.producer("t")
producer.send(b"a")
if os.fork() == 0:
    try:
        next(reader)
    except RuntimeError as error:
        print(error)
    reader.close()
    log.close()
    del log, reader, producer
    gc.collect()
    sys.exit()
assert os.wait()[1] == 0
log.create_topic("child-is-gone")
log.append("t", b"b")
print([next(reader).value for _ in range(2)])
log.close()
"""
    held = broker.hold(Append)

    def release(asked):
        broker.release(Append, held)
        asked.serve()

    broker.script(CreateTopic, release)
    child, parent = run_python(code, broker.address).stdout.splitlines()
    assert "before a fork" in child and parent == "[b'a', b'b']"
    assert len({asked.session for asked in broker.history}) == 1


def test_port_where_nothing_listens_is_unavailable():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with Client(address, timeout=0.2) as log, pytest.raises(Unavailable, match=address):
            log.append("t", b"a")


def test_server_of_another_protocol_is_named_as_such():
    def answer(listener):
        with listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            while connection.recv(1024):
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(answer, listener)
        with Client(f"127.0.0.1:{listener.getsockname()[1]}") as log, pytest.raises(Unavailable, match="not speak"):
            log.topics()
