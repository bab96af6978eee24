"""Closing, dropping and sharing clients, within this process."""

import asyncio
import gc
import sys
import threading

import anyio
import pytest
import trio

from quorumlog import AsyncClient, Client, Unavailable
from quorumlog.client.writing import outbox
from quorumlog.protocol.replies import Code
from quorumlog.protocol.requests import Append, Positions

from .fake_cluster import refuse
from .virtual import begin, settle, virtual

VALUES = [b"%d" % n for n in range(2000)]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_async_client_is_connected_and_closed_in_different_tasks_and_again(broker, backend):
    async def in_a_task(call):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call)

    async def main():
        before = len(anyio.get_running_tasks())
        await in_a_task(log.connect)
        producer = log.producer("t")
        for value in VALUES:
            await producer.send(value)
        await in_a_task(log.aclose)
        await log.aclose()
        assert producer.acknowledged == len(VALUES)
        await anyio.wait_all_tasks_blocked()
        assert len(anyio.get_running_tasks()) == before
        with pytest.raises(RuntimeError, match="closed"):
            await log.topics()

    log = AsyncClient(broker.address)
    anyio.run(main, backend=backend)
    anyio.run(main, backend=backend)
    assert broker.values() == VALUES * 2


def test_asyncio_block_is_left_in_another_task_than_entered_it(broker):
    async def fixture():
        async with AsyncClient(broker.address) as log, log.producer("t") as producer:
            yield producer

    with asyncio.Runner() as runner:
        steps = fixture()
        producer = runner.get_loop().run_until_complete(anext(steps))
        runner.run(producer.send(b"a"))
        runner.get_loop().run_until_complete(anext(steps, None))
    assert broker.values() == [b"a"]


def test_async_client_of_another_loop_says_so(broker):
    with asyncio.Runner() as runner:
        log = runner.run(AsyncClient(broker.address).connect())
        with pytest.raises(RuntimeError, match="another event loop"):
            asyncio.run(log.topics())


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_event_loop_that_ends_with_the_client_open_delivers_first(broker, backend):
    async def main():
        producer = (await AsyncClient(broker.address).connect()).producer("t")
        for value in VALUES:
            await producer.send(value)

    anyio.run(main, backend=backend)
    assert broker.values() == VALUES


def test_task_that_asyncio_run_cancels_as_it_ends_delivers_first(broker):
    async def work(sent):
        async with AsyncClient(broker.address) as log, log.producer("t") as producer:
            for value in VALUES:
                await producer.send(value)
            await asyncio.to_thread(broker.wait_until, lambda: broker.seen(Append))
            sent.set()
            await asyncio.Event().wait()

    async def main():
        tasks.append(asyncio.create_task(work(sent := asyncio.Event())))
        await sent.wait()

    tasks = []
    broker.script(Append, lambda _: None)  # so the first batch must be sent again after the cancellation
    asyncio.run(main())
    assert broker.values() == VALUES


@virtual
async def test_first_sends_of_many_tasks_keep_their_order(cluster, log):
    producer = log.producer("t")
    async with trio.open_nursery() as nursery:
        held = cluster.hold(Append)
        for value in VALUES[:5]:
            await begin(nursery, producer.send(value))
        cluster.release(Append, held)
    await producer.aclose()
    assert cluster.values() == VALUES[:5]


@virtual
async def test_closing_the_async_client_raises_the_error_that_nobody_has_seen(cluster):
    cluster.scripts[Append] = refuse(Code.UNAVAILABLE)
    with pytest.raises(Unavailable, match="2 records sent to topic t may be lost"):
        async with cluster.client() as log:
            producer = log.producer("t")
            await producer.send(b"a")
            await producer.send(b"b")
            await trio.sleep(60)


@virtual
async def test_dropped_producer_that_fails_is_logged(cluster, caplog):
    cluster.scripts[Append] = refuse(Code.UNAVAILABLE)
    with pytest.raises(Unavailable):
        async with cluster.client() as log:
            await log.producer("t").send(b"a")
            await trio.sleep(60)
            logged = caplog.text
    assert "1 record sent to topic t may be lost" in logged


def test_dropped_client_and_producer_deliver_and_then_end(broker):
    held = broker.hold(Append)
    producer = Client(broker.address).producer("t")
    [thread] = [it for it in threading.enumerate() if it.name == "quorumlog"]
    for value in VALUES:
        producer.send(value)
    del producer
    gc.collect()
    broker.wait_until(lambda: held)
    with broker.changed:
        broker.release(Append, held)
    thread.join(60)
    assert not thread.is_alive() and broker.values() == VALUES


def test_blocking_client_works_inside_a_running_loop(broker):
    async def cell():
        with Client(broker.address) as log, log.producer("t") as producer:
            producer.send(b"a")
            producer.flush()
            return [record.value for record in log.read("t")]

    assert asyncio.run(cell()) == [b"a"]


@pytest.mark.parametrize("handler", ["close", "flush", "send", "close the client"])
def test_producer_may_be_used_at_each_point_where_a_signal_can_interrupt_send(broker, handler):
    """Python runs signal handlers as a function begins and after a call returns, as it does a profiler."""

    def interrupt(frame, event, _):
        nonlocal points
        if event in ("call", "c_return") and (points := points - 1) == 0:
            if handler == "send":
                producer.send(b"handler")
                sent.append(b"handler")
            {"close": producer.close, "close the client": log.close}.get(handler, producer.flush)()
            assert sorted(broker.values()) in (sorted(sent), sorted([*sent, value]))

    sent = []
    for point in range(1, 100):
        points, value = point, b"%d" % point
        with Client(broker.address) as log, log.producer("t") as producer:
            sys.setprofile(interrupt)
            try:
                producer.send(value, key="k")
                sent.append(value)
            except RuntimeError as error:
                assert "closed" in str(error)
            finally:
                sys.setprofile(None)
        assert sorted(broker.values()) == sorted(sent)
        if points > 0:
            break
    assert 5 < point < 99


def test_threads_that_switch_often_lose_nothing_and_leave_no_record_waiting(broker, monkeypatch):
    def work(worker):
        for value in VALUES:
            producer.send(b"%d %s" % (worker, value), partition=worker % 2)

    broker.create("wide", 2)
    monkeypatch.setattr(outbox, "BATCH_BYTES", 2000)
    monkeypatch.setattr(outbox, "BUFFER_BYTES", 20_000)
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with Client(broker.address) as log, log.producer("wide") as producer:
            threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            broker.wait_until(lambda: broker.log("wide", 0).end + broker.log("wide", 1).end == 4 * len(VALUES))
    finally:
        sys.setswitchinterval(interval_s)
    for worker in range(4):
        own = [value.split()[1] for value in broker.values("wide", worker % 2) if value.startswith(b"%d " % worker)]
        assert own == VALUES


@pytest.mark.parametrize("way", ["append", "append_batch", "send"])
@pytest.mark.parametrize("start", [{"start": "latest"}, {"last": 0}])
@virtual
async def test_read_from_the_end_sees_the_next_append_without_being_entered(cluster, log, start, way):
    await log.append("t", b"before")
    held = cluster.hold(Positions)
    async with log.producer("t") as producer, trio.open_nursery() as nursery:
        reader = log.read("t", follow=True, **start)
        value = [b"after"] if way == "append_batch" else b"after"
        await begin(nursery, producer.send(value) if way == "send" else getattr(log, way)("t", value))
        await settle()
        cluster.release(Positions, held)
    with trio.fail_after(60):
        assert (await anext(reader)).value == b"after"


def test_read_from_the_end_sees_the_append_of_another_client_in_its_loop(broker):
    async def main():
        async with AsyncClient(broker.address) as log, AsyncClient(broker.address) as other, asyncio.timeout(60):
            await other.append("t", b"before")
            reader = log.read("t", start="latest", follow=True)
            await other.append("t", b"after")
            await other.append("t", b"last")
            return (await anext(reader)).value

    assert asyncio.run(main()) == b"after"
