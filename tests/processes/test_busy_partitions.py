"""Many partitions that are busy at once share a write-ahead log, on real files and threads."""

import pytest
import trio

from quorumlog import AsyncClient
from quorumlog.tools.local_cluster import ProcessCluster

from .support import connect, wait_until

PARTITIONS = 32


@pytest.mark.thorough
def test_lone_broker_that_is_killed_under_load_keeps_every_acknowledged_record():
    acknowledged = [[] for _ in range(PARTITIONS)]

    async def write(log, number):
        while True:
            value = b"%d" % len(acknowledged[number])
            await log.append("t", value, partition=number)
            acknowledged[number].append(value)

    async def write_until_killed():
        with trio.fail_after(60):
            async with AsyncClient(cluster.address, timeout=60) as log, trio.open_nursery() as writers:
                await log.create_topic("t", partitions=PARTITIONS)
                for number in range(PARTITIONS):
                    writers.start_soon(write, log, number)
                while min(map(len, acknowledged)) < 30 or not wal.exists():
                    await trio.sleep(0.01)
                cluster.kill(1)
                writers.cancel_scope.cancel()

    with ProcessCluster(1) as cluster:
        wal = cluster.directory(1) / "segments.wal"
        trio.run(write_until_killed)
        cluster.start(1)
        with connect(cluster.address) as log:
            for number, values in enumerate(acknowledged):
                assert [record.value for record in log.read("t", partition=number)][: len(values)] == values
        wait_until(lambda: not wal.exists())
