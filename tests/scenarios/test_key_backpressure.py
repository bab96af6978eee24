"""A producer that outruns the leader's index of keys is held back, on the simulated cluster."""

from unittest.mock import patch

import trio

from tests.simulation.cluster import simulated

SMALL = (
    ("partitions.records.indexer.MAX_LAG_RECORDS", 20),
    ("partitions.records.indexer._STEP_BYTES", 1),
    ("partitions.records.versions.MAX_RECENT_KEYS", 150),
)
BATCH, BATCHES = 10, 40


def slow_index(cluster, records, delay_s=0.1):
    """Each of its jobs starts that much later."""
    reader, clock = records.replica.reader, records.replica.host.clock
    read = reader.read
    return patch.object(reader, "read", lambda *job: clock.call_at(clock.now() + delay_s, lambda: read(*job)))


async def load(log):
    for first in range(0, BATCH * BATCHES, BATCH):
        await log.append_batch("t", [b"%d" % number for number in range(first, first + BATCH)], key=b"%d" % first)


@simulated(brokers=1, constants=SMALL)
async def test_bulk_load_waits_for_the_index_and_other_appends_do_not_wait_for_the_load(cluster):
    async with cluster.client() as log, cluster.client() as other:
        await log.create_topic("t", index_keys=True)
        await other.append("t", b"first", key="k", expected_version=0)
        records, problems = cluster.records(cluster.partition_id("t"), 1), set()
        with slow_index(cluster, records):
            async with trio.open_nursery() as tasks:
                tasks.start_soon(load, log)
                for version in range(1, 12, 2):
                    await trio.sleep(0.5)
                    assert records.indexer._lag <= 20 + 2 * BATCH
                    problems.update((it.kind, it.severity) for it in (await other.status()).problems)
                    with trio.fail_after(0.5):
                        await other.append("t", b"conditional %d" % version, key="k", expected_version=version)
                    with trio.fail_after(0.5):
                        await other.append("t", b"plain %d" % version, key="k")
        assert problems == {("key_index_behind", "notice")}
        await cluster.until(lambda: not cluster[1].node.problems.current())


@simulated(brokers=1, constants=SMALL)
async def test_appends_that_are_held_go_on_when_the_index_hangs(cluster):
    async with cluster.client() as log:
        await log.create_topic("t", index_keys=True)
        await log.append("t", b"first", key="k", expected_version=0)
        with slow_index(cluster, cluster.records(cluster.partition_id("t"), 1), 60):
            with trio.fail_after(10 * cluster.timeout_s):
                await load(log)
            [problem] = (await log.status()).problems
        assert (problem.kind, problem.severity) == ("key_index_behind", "warning")
