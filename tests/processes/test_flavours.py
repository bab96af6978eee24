"""The client behaves the same, and leaves nothing behind, blocking, under asyncio and under trio."""

import asyncio
import signal
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import anyio
import pytest

from quorumlog import (
    Ack,
    AsyncClient,
    Event,
    Group,
    GroupNotFound,
    PositionConflict,
    PositionOutOfRange,
    Rejected,
    TopicExists,
    TopicNotFound,
)
from quorumlog.tools.local_cluster import ProcessCluster

from .flavours import in_every_flavour
from .support import MAX_WAIT_S, check_logs, connect, new_name, saved_positions, values

FLAVOURS = ["blocking", "asyncio", "trio"]


@pytest.fixture(scope="module")
def shared_cluster():
    with ProcessCluster(1) as cluster:
        yield cluster
        check_logs(cluster)


@pytest.fixture(scope="module")
def client(shared_cluster):
    with connect(shared_cluster.address) as client:
        yield client


@pytest.fixture
def abc(client, topic):
    """A topic of three records."""
    client.append_batch(topic, list("abc"))
    return topic


async def values_of(records):
    return b"".join([record.value async for record in records])


async def place_of(log, group):
    """A group's members, and its position on its one partition."""
    status = await log.describe_group(group)
    return status.members, status.partitions[0].position


@in_every_flavour
async def test_topics_are_managed(log):
    topic = await log.create_topic(new_name(), partitions=2)
    with pytest.raises(TopicExists):
        await log.create_topic(topic.name)
    assert await log.create_topic(topic.name, exist_ok=True) == topic
    assert topic in await log.topics()
    assert (await log.alter_topic(topic.name, retention_ms=5000)).retention_ms == 5000
    await log.transfer_leader(topic.name, 1, to=1)
    assert [it.partition for it in (await log.status()).partitions if it.topic == topic.name] == [0, 1]
    await log.delete_topic(topic.name)
    with pytest.raises(TopicNotFound):
        await log.positions(topic.name)


@in_every_flavour
async def test_conditions_sources_and_keys_hold(log):
    topic = (await log.create_topic(new_name(), index_keys=True)).name
    assert await log.append_batch(topic, ["a", "b"], key="k", expected_version=0) == Ack(0, 0, 2)
    assert await log.append(topic, "c", key="other", expected_position=2) == Ack(0, 2, 1)
    for stale, actual in [({"expected_version": 1}, 2), ({"expected_position": 2}, 3)]:
        with pytest.raises(PositionConflict) as conflict:
            await log.append(topic, "x", key="k", **stale)
        assert conflict.value.actual == actual
    acks = [await log.append(topic, "d", key="k", source="outbox", sequence=7) for _ in range(2)]
    assert [ack.duplicate for ack in acks] == [False, True]
    assert await values_of(log.read(topic, key="k")) == b"abd"


@in_every_flavour
async def test_what_a_producer_sent_is_read_from_any_place(log, topic):
    async with log.producer(topic) as producer:
        for n, value in enumerate("abcde"):
            await producer.send(Event(value, key=b"\xff", headers=[("ü", None)], timestamp=n * 1000))
        await producer.flush()
        assert producer.acknowledged == 5
    [[first]] = [records async for records in log.read(topic, limit=1).batches()]
    assert (first.key, first.value, first.headers, first.timestamp) == (b"\xff", b"a", (("ü", None),), 0)
    assert await values_of(log.read(topic, start=1, limit=2)) == b"bc"
    assert await values_of(log.read(topic, last=2)) == b"de"
    assert await values_of(log.read(topic, start=datetime.fromtimestamp(2, UTC))) == b"cde"
    with pytest.raises(PositionOutOfRange):
        await values_of(log.read(topic, start=6))


@in_every_flavour
async def test_reads_may_be_left_at_any_point(log, abc):
    async for _ in log.read(abc, follow=True):
        break
    never_closed = log.read(abc, follow=True)
    assert (await anext(never_closed)).value == b"a"
    async with log.read(abc, start="latest", follow=True) as reader:
        await log.append(abc, "d")
        assert (await anext(reader)).value == b"d"
    assert await values_of(reader) == b""


@in_every_flavour
async def test_exception_and_break_leave_their_record_uncommitted(log, abc):
    group = new_name()
    with pytest.raises(LookupError):
        async with log.consumer(abc, group=group) as consumer:
            async for record in consumer:
                if record.value == b"b":
                    raise LookupError
    assert await place_of(log, group) == ([], 1)
    async with log.consumer(abc, group=group) as consumer:
        async for record in consumer:
            if record.value == b"c":
                break
    assert await place_of(log, group) == ([], 2)
    async with log.consumer(abc, group=group, follow=False) as consumer:
        assert await values_of(consumer) == b"c"
    assert await place_of(log, group) == ([], 3)


@in_every_flavour
async def test_group_is_committed_by_hand_stopped_reset_and_deleted(log, abc):
    group = new_name()
    async with log.consumer(abc, group=group, auto_commit=False) as consumer:
        async for records in consumer.batches(max_records=3, max_wait=MAX_WAIT_S):
            await consumer.commit(records[1])
            consumer.stop()
        with pytest.raises(Rejected, match="has members"):
            await log.delete_group(group)
    assert await place_of(log, group) == ([], 2)
    await log.reset_group(group, abc, to="earliest")
    assert await place_of(log, group) == ([], 0)
    assert Group(group, "empty") in await log.groups()
    await log.delete_group(group)
    with pytest.raises(GroupNotFound):
        await log.describe_group(group)


async def work_and_wait(address, topic, group, waiting):
    async with (
        AsyncClient(address, timeout=MAX_WAIT_S) as log,
        log.producer(topic),
        log.read(topic, start="latest", follow=True),
        log.consumer(topic, group=group) as consumer,
    ):
        async for record in consumer:
            if record.value == b"c":
                waiting()
                await anyio.sleep_forever()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_cancelled_scope_commits_what_is_done_and_leaves_the_group(shared_cluster, client, abc, backend):
    async def main():
        before = len(anyio.get_running_tasks())
        with anyio.CancelScope() as scope:
            await work_and_wait(shared_cluster.address, abc, group, scope.cancel)
        assert scope.cancelled_caught and len(anyio.get_running_tasks()) == before

    group = new_name()
    anyio.run(main, backend=backend)
    assert (client.describe_group(group).members, saved_positions(client, group)) == ([], [2])


def test_cancelled_asyncio_task_commits_what_is_done_and_leaves_the_group(shared_cluster, client, abc):
    async def main():
        task = asyncio.create_task(work_and_wait(shared_cluster.address, abc, group, lambda: task.cancel()))
        await asyncio.wait([task])
        assert task.cancelled() and len(asyncio.all_tasks()) == 1

    group = new_name()
    asyncio.run(main())
    assert (client.describe_group(group).members, saved_positions(client, group)) == ([], [2])


def program(*arguments):
    """With every warning on, and on stderr."""
    return [sys.executable, "-P", "-W", "always", Path(__file__).with_name("programs.py"), *arguments]


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_ctrl_c_commits_what_is_done_and_leaves_nothing_behind(shared_cluster, client, abc, flavour):
    group, pipes = new_name(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(program("interrupted", flavour, shared_cluster.address, abc, group), **pipes) as process:
        try:
            assert process.stdout.readline() == "waiting\n"
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=MAX_WAIT_S) == ("interrupted, with threads ['MainThread']\n", "")
        finally:
            process.kill()
    assert (client.describe_group(group).members, saved_positions(client, group)) == ([], [2])


@pytest.mark.thorough
def test_ctrl_c_under_trio_is_orderly_wherever_it_strikes(shared_cluster, abc):
    command = [sys.executable, "-P", "-W", "always", Path(__file__).with_name("ctrl_c.py"), shared_cluster.address, abc]
    ended = subprocess.run([*command, "17"], capture_output=True, text=True, timeout=150)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert int(ended.stdout) >= 10  # places tried


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_what_stays_the_parents_fails_at_once_in_a_child_and_spares_the_parent(shared_cluster, client, abc, flavour):
    group = new_name()
    command = program("forking", flavour, shared_cluster.address, abc, group)
    done = subprocess.run(command, capture_output=True, text=True, timeout=MAX_WAIT_S)
    assert (done.returncode, done.stderr) == (0, "")
    calls = 3 if flavour == "blocking" else 6
    assert ["before a fork" in line for line in done.stdout.splitlines()] == [True] * calls, done.stdout
    assert values(client, abc) == [b"a", b"b", b"c", b"new client", b"parent"]
    assert saved_positions(client, group) == [2]
