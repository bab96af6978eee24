"""The client in the places where programs run code: at exit, in signal handlers, after a fork, among greenlets."""

import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from quorumlog.tools.local_cluster import ProcessCluster

from .support import MAX_WAIT_S, new_name, values, wait_until

pytestmark = pytest.mark.thorough

SENT = [b"%d" % n for n in range(5000)]
PRELUDE = """
import atexit, os, signal, sys
TOPIC, BROKER_PID = os.environ["TOPIC"], int(os.environ["BROKER_PID"])
def send_all(producer):
    for n in range(5000):
        producer.send(b"%d" % n)
"""
GREEN = {
    "gevent": """
        import gevent.monkey
        gevent.monkey.patch_all()
        spawn, wait = gevent.spawn, gevent.Greenlet.get
    """,
    "eventlet": """
        import eventlet
        eventlet.monkey_patch()
        spawn, wait = eventlet.spawn, eventlet.greenthread.GreenThread.wait
    """,
}


@pytest.fixture(scope="module")
def shared_cluster():
    with ProcessCluster(1) as cluster:
        yield cluster


@pytest.fixture
def environment(cluster, topic):
    """The short form of its address is looked up like a name, which needs a thread, and leads nowhere else."""
    server = cluster.address.replace("127.0.0.1", "127.1")
    own = {"QUORUMLOG_SERVER": server, "TOPIC": topic, "BROKER_PID": str(cluster.pid(1))}
    return {**os.environ, **own, "EVENTLET_NO_GREENDNS": "yes"}  # eventlet's resolver would ask a name server


@pytest.fixture
def run(environment, tmp_path, cluster):
    def run(*parts, status=0):
        (script := tmp_path / "program.py").write_text("\n".join(map(textwrap.dedent, (PRELUDE, *parts))))
        command = [sys.executable, "-W", "ignore", script]
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=MAX_WAIT_S
        )
        cluster.resume(1)
        assert done.returncode == status, done.stderr
        assert status or not done.stderr, done.stderr
        return done

    return run


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", 0),
        ("sys.exit(3)", 3),
        ("raise KeyError", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("del producer", 0),
        ("os._exit(0)", 0),
    ],
)
def test_open_producer_is_flushed_however_the_program_ends(run, client, topic, ending, status):
    run("import quorumlog; producer = quorumlog.Client().producer(TOPIC); send_all(producer)", ending, status=status)
    assert values(client, topic) == SENT


@pytest.mark.parametrize("ending", ["", "del producer", "import time; time.sleep(2)", "os._exit(0)"])
def test_records_that_cannot_be_flushed_are_counted_and_fail_the_exit(run, tmp_path, ending):
    code = """
        import quorumlog
        unclosed = open("notes", "w")
        unclosed.write("kept")
        producer = quorumlog.Client(timeout=1.5).producer(TOPIC)
        os.kill(BROKER_PID, signal.SIGSTOP)
        send_all(producer)
    """
    assert re.search(r"quorumlog: 5000 records sent to topic \S+ may be lost: ", run(code, ending, status=120).stderr)
    assert (tmp_path / "notes").read_text() == ("" if "_exit" in ending else "kept")


def test_error_that_the_program_has_handled_leaves_the_exit_alone(run):
    run("""
        import quorumlog
        log = quorumlog.Client()
        producer = log.producer(TOPIC)
        log.delete_topic(TOPIC)
        producer.send("a")
        try:
            producer.flush()
        except quorumlog.TopicNotFound:
            pass
    """)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_event_loop_that_ends_with_records_that_cannot_be_flushed_fails_the_exit(run, backend):
    code = f"""
        import anyio, quorumlog
        async def main():
            log = await quorumlog.AsyncClient(timeout=1.5).connect()
            producer = await log.producer(TOPIC).__aenter__()
            os.kill(BROKER_PID, signal.SIGSTOP)
            await producer.send("a")
        anyio.run(main, backend={backend!r})
    """
    assert "quorumlog: 1 record sent to topic" in run(code, status=120).stderr


def test_consumer_task_that_asyncio_run_cancels_as_it_ends_commits_and_leaves(run, client, topic):
    client.append_batch(topic, ["a", "b", "c"])
    run("""
        import asyncio, quorumlog
        async def work(idle):
            async with quorumlog.AsyncClient() as log, log.consumer(TOPIC, group=TOPIC) as consumer:
                async for record in consumer:
                    if record.value == b"c":
                        idle.set()
                        await asyncio.Event().wait()
        async def main():
            global task
            task = asyncio.create_task(work(idle := asyncio.Event()))
            await idle.wait()
        asyncio.run(main())
    """)
    status = client.describe_group(topic)
    assert (status.members, status.lag) == ([], 1)


def test_event_loop_that_is_only_stopped_is_run_again_at_exit(run, client, topic):
    run("""
        import asyncio, quorumlog
        async def main():
            producer = (await quorumlog.AsyncClient().connect()).producer(TOPIC)
            for n in range(5000):
                await producer.send(b"%d" % n)
        asyncio.new_event_loop().run_until_complete(main())
    """)
    assert values(client, topic) == SENT


@pytest.mark.parametrize(
    "code",
    [
        """
        atexit.register(lambda: (send_all(producer), producer.flush()))
        import quorumlog
        producer = quorumlog.Client().producer(TOPIC)
        """,
        """
        atexit.register(lambda: send_all(log.producer(TOPIC)))
        import quorumlog
        log = quorumlog.Client()
        """,
        """
        import threading
        @atexit.register
        def hook():
            import quorumlog
            send_all(quorumlog.Client().producer(TOPIC))
        """,
        """
        import threading, quorumlog
        def refuse(_):
            raise RuntimeError("can't create new thread at interpreter shutdown")
        @atexit.register
        def hook():
            threading.Thread.start = refuse  # as Python 3.12 does
            with quorumlog.Client() as log:
                send_all(log.producer(TOPIC))
        """,
        """
        import asyncio, quorumlog
        async def main():
            async with quorumlog.AsyncClient() as log:
                await log.append_batch(TOPIC, [b"%d" % n for n in range(5000)])
        atexit.register(lambda: asyncio.run(main()))
        """,
        """
        import threading, quorumlog
        def late():
            threading.main_thread().join()
            send_all(quorumlog.Client().producer(TOPIC))
        threading.Thread(target=late).start()
        """,
    ],
    ids=["older hook", "first call in hook", "import in hook", "no threads", "asyncio in hook", "thread after main"],
)
def test_records_sent_while_the_program_ends_are_stored(run, client, topic, code):
    run(code)
    assert values(client, topic) == SENT


def test_call_from_a_finalizer_after_the_threads_have_stopped_fails_and_does_not_hang(run):
    code = """
        import quorumlog
        class Holder:
            def __del__(self, write=os.write):
                try:
                    self.producer.send("late")
                except RuntimeError:
                    write(1, b"refused")
                self.log.close()
        holder = Holder()
        holder.log = quorumlog.Client()
        holder.producer = holder.log.producer(TOPIC)
    """
    assert run(code).stdout == "refused"


@pytest.mark.parametrize("green", ["", *GREEN])
@pytest.mark.parametrize("action", ["producer.close()", "log.close()", "producer.flush(); log.topics()", "pass"])
def test_sigterm_handler_flushes_while_the_main_thread_sends(run, client, topic, action, green):
    code = f"""
        import quorumlog
        log = quorumlog.Client()
        producer, sent = log.producer(TOPIC), 0
        def stop(*_):
            {action}
            print(sent)
            sys.exit()
        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGTERM))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        while True:
            producer.send(b"%d" % sent)
            sent += 1
    """
    sent, stored = int(run(GREEN.get(green, ""), code).stdout), values(client, topic)
    assert stored == [b"%d" % n for n in range(len(stored))] and len(stored) - sent in (0, 1)


@pytest.mark.parametrize("green", ["", *GREEN])
def test_signal_handler_appends_commits_and_closes_while_the_main_thread_waits(run, client, topic, green):
    client.append_batch(topic, ["a", "b"])
    code = """
        import quorumlog
        log = quorumlog.Client()
        consumer = log.consumer(TOPIC, group=TOPIC, auto_commit=False)
        def stop(*_):
            consumer.commit()
            consumer.close()
            log.append(TOPIC, "bye")
        signal.signal(signal.SIGALRM, stop)
        for record in consumer:
            if record.value == b"b":
                signal.setitimer(signal.ITIMER_REAL, 0.1)
    """
    run(GREEN.get(green, ""), code)
    assert values(client, topic) == [b"a", b"b", b"bye"] and client.describe_group(topic).lag == 1


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("green", GREEN)
def test_greenlets_share_clients_and_run_while_one_waits(run, client, topic, green, patch_first):
    code = """
        import asyncio, quorumlog
        first, second = quorumlog.Client(), quorumlog.Client()
        reading = spawn(lambda: len(list(first.read(TOPIC, follow=True, limit=2000))))
        for each in [spawn((first, second)[n % 2].append, TOPIC, "a") for n in range(2000)]:
            wait(each)
        assert wait(reading) == 2000
        asyncio.run(asyncio.sleep(0))  # no loop of a client's counts as running here
        before = len(os.listdir("/dev/fd"))
        for _ in range(40):
            with quorumlog.Client() as log:
                log.topics()
        while len(os.listdir("/dev/fd")) > before:  # each thread closes its loop just after `close` has returned
            first.topics()
        send_all(first.producer(TOPIC))
    """
    run("" if patch_first else "import quorumlog", GREEN[green], code)
    assert values(client, topic) == [b"a"] * 2000 + SENT


FORKS = {
    "fork": "os.waitpid(pid, 0) if (pid := os.fork()) else (child(), sys.exit())",
    "fork and _exit": "os.waitpid(pid, 0) if (pid := os.fork()) else (child(), os._exit(0))",
    "fork in C": "os.waitpid(pid, 0) if (pid := ctypes.PyDLL(None).fork()) else (child(), os._exit(0))",
    "process": "(process := context.Process(target=child)).start(); process.join()",
    "pool": "with context.Pool(1) as pool: pool.apply(child)",
}


@pytest.mark.parametrize(("way", "green"), [*((way, "") for way in FORKS), *(("fork", green) for green in GREEN)])
def test_child_connects_afresh_and_leaves_the_parent_its_records_and_groups(run, client, topic, way, green):
    code = """
        import ctypes, multiprocessing, quorumlog, time
        context = multiprocessing.get_context("fork")
        log = quorumlog.Client()
        producer, consumer = log.producer(TOPIC), log.consumer(TOPIC, group=TOPIC)
        log.append(TOPIC, "first")
        next(consumer)
        members = log.describe_group(TOPIC).members
        def child():
            os.kill(BROKER_PID, signal.SIGCONT)
            producer.send("child")
            log.append(TOPIC, "appended")
            send_all(producer)
        os.kill(BROKER_PID, signal.SIGSTOP)
        for _ in range(100):
            producer.send("parent")
        time.sleep(0.05)  # a fork in C needs a moment at which no other thread wants the interpreter
    """
    run(GREEN.get(green, ""), code, FORKS[way], "assert log.describe_group(TOPIC).members == members; next(consumer)")
    assert sorted(values(client, topic)) == sorted([b"first", b"child", b"appended", *[b"parent"] * 100, *SENT])


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_child_process_that_cannot_flush_has_a_failing_exit_code(run, method):
    code = f"""
        import multiprocessing
        def child():
            import quorumlog
            producer = quorumlog.Client(timeout=1.5).producer(TOPIC)
            os.kill(BROKER_PID, signal.SIGSTOP)
            producer.send("a")
        if __name__ == "__main__":
            (process := multiprocessing.get_context({method!r}).Process(target=child)).start()
            process.join()
            sys.exit(process.exitcode)
    """
    assert run(code, status=120).stderr.count("quorumlog: 1 record sent to topic") == 1


def test_async_client_is_connected_again_in_a_child(run, client, topic):
    run("""
        import asyncio, multiprocessing, quorumlog
        log = quorumlog.AsyncClient()
        async def work(value):
            await log.connect()
            await log.append(TOPIC, value)
        async def main():
            await work("parent")
            context = multiprocessing.get_context("fork")
            (process := context.Process(target=lambda: asyncio.run(work("child")))).start()
            process.join()
            await log.append(TOPIC, "again")
        asyncio.run(main())
    """)
    assert values(client, topic) == [b"parent", b"child", b"again"]


@pytest.mark.parametrize("worker", ["sync", "gthread", "gevent"])
def test_gunicorn_workers_use_a_preloaded_client_and_flush_as_they_stop(environment, tmp_path, client, topic, worker):
    code = """
        import quorumlog
        log = quorumlog.Client()
        producer = log.producer(TOPIC)
        producer.send("master")
        def app(environ, respond):
            log.append(TOPIC, "appended")
            send_all(producer)
            respond("200 OK", [])
            return [b"ok"]
    """
    (tmp_path / "web.py").write_text(PRELUDE + textwrap.dedent(code))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--preload", "-w", "2", "-k", worker, "-b", f"fd://{listener.fileno()}", "--no-control-socket"]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, "-m", "gunicorn", *options, "web:app"]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def get(_):
            with opener.open(url, timeout=MAX_WAIT_S) as response:
                return response.read()

        with subprocess.Popen(command, env=environment, cwd=tmp_path, pass_fds=[listener.fileno()]) as server:
            try:
                with ThreadPoolExecutor(4) as pool:
                    assert list(pool.map(get, range(8))) == [b"ok"] * 8
            finally:
                server.terminate()
    assert server.returncode == 0
    assert sorted(values(client, topic)) == sorted([b"master", *[b"appended", *SENT] * 8])


def test_pytest_asyncio_yield_fixtures_hold_clients(run, client, topic):
    run("""
        import pytest, pytest_asyncio, quorumlog
        @pytest_asyncio.fixture
        async def entered():
            async with quorumlog.AsyncClient() as log, log.producer(TOPIC) as producer:
                async with log.consumer(TOPIC, group=TOPIC) as consumer:
                    yield producer, consumer
        @pytest_asyncio.fixture
        async def connected():
            yield (log := await quorumlog.AsyncClient().connect())
            await log.aclose()
        @pytest.mark.asyncio
        async def test_both(entered, connected):
            producer, consumer = entered
            await connected.append(TOPIC, "a")
            await producer.send((await anext(consumer)).value + b"b")
        if __name__ == "__main__":
            sys.exit(pytest.main([__file__, "-o", "asyncio_default_fixture_loop_scope=function"]))
    """)
    assert values(client, topic) == [b"a", b"ab"]


def test_async_handler_that_blocks_the_loop_gets_each_record_once(run, client, topic):
    client.append_batch(topic, SENT[:8])
    code = """
        import asyncio, time, quorumlog
        async def main():
            async with quorumlog.AsyncClient(timeout=1) as log:
                async with log.consumer(TOPIC, group=TOPIC, session_timeout=3, follow=False) as consumer:
                    async for record in consumer:
                        time.sleep(1.2)
                        print(record.position, end="")
        asyncio.run(main())
    """
    assert run(code).stdout == "01234567" and client.describe_group(topic).lag == 0


def test_relay_that_is_killed_has_an_output_for_each_input_that_it_committed(environment, client, topic):
    code = """
        import quorumlog, time
        with quorumlog.Client() as log, log.producer(sys.argv[1]) as producer:
            for record in log.consumer(TOPIC, group=TOPIC):
                for part in range(200):
                    producer.send(record.value + bytes(1000) * bool(part))
    """
    client.append_batch(topic, SENT)
    output = client.create_topic(new_name()).name
    client.reset_group(topic, topic, to="earliest")
    with subprocess.Popen([sys.executable, "-c", PRELUDE + textwrap.dedent(code), output], env=environment) as relay:
        try:
            wait_until(lambda: client.describe_group(topic).partitions[0].position)
        finally:
            relay.kill()
    position = client.describe_group(topic).partitions[0].position
    assert client.positions(output)[0].end >= 200 * position > 0
