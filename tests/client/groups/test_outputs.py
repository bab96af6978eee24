"""A commit never runs ahead of what the client's producers were given."""

from contextlib import suppress

import pytest
import trio

from quorumlog import OutcomeUnknown, QuorumlogError, Rejected, Unavailable
from quorumlog.protocol.replies import Code
from quorumlog.protocol.requests import Append
from tests.client.fake_cluster import refuse
from tests.client.virtual import begin

from .virtual import Worker, until, virtual


async def start(cluster):
    await cluster.fill(2)
    cluster.create("out")


async def relay(consumer, producer, count):
    """After this, `count` records are done and one more is in hand."""
    await anext(consumer)
    for _ in range(count):
        await producer.send(b"output")
        await anext(consumer)


def committed(cluster):
    return sum(cluster.saved().values())


@pytest.mark.parametrize("occasion", ["timer", "manual", "leaving", "rebalance"])
@virtual
async def test_commit_waits_until_earlier_outputs_are_durable(cluster, occasion):
    await start(cluster)
    held = cluster.hold(Append)
    async with cluster.client() as log, log.producer("out") as producer, trio.open_nursery() as nursery:
        consumer = await log.consumer("t", group="g", auto_commit=occasion != "manual").__aenter__()
        await relay(consumer, producer, 7)
        if occasion == "manual":
            await begin(nursery, consumer.commit())
        elif occasion == "leaving":
            await begin(nursery, consumer.__aexit__(None, None, None))
        elif occasion == "rebalance":
            other = Worker(cluster)
        await trio.sleep(20)
        assert committed(cluster) == 0
        cluster.release(Append, held)
        await until(lambda: committed(cluster) >= 7)
        assert cluster.log("out").end == 7
        if occasion == "rebalance":
            await until(lambda: [len(share) for share in cluster.shares()] == [2, 2])
            assert len(other.handled) <= 1


@virtual
async def test_commit_does_not_wait_for_later_outputs(cluster):
    await start(cluster)
    held = cluster.hold(Append)
    async with cluster.client() as log, log.producer("out") as producer, log.consumer("t", group="g") as consumer:
        await relay(consumer, producer, 1)
        await trio.sleep(1)
        await producer.send(b"later")
        await trio.sleep(1)
        held.pop(0).serve()
        await trio.sleep(1)
        assert (committed(cluster), producer.acknowledged) == (1, 1)
        cluster.release(Append, held)


@pytest.mark.parametrize(("code", "error"), [(Code.REJECTED, Rejected), (Code.UNAVAILABLE, Unavailable)])
@virtual
async def test_failed_producer_ends_the_consumer_with_nothing_committed(cluster, code, error):
    await start(cluster)
    cluster.scripts[Append] = refuse(code)
    async with cluster.client() as log:
        with pytest.raises(error, match="a producer failed: 1 record sent to topic out"):
            async with log.consumer("t", group="g") as consumer:
                await anext(consumer)
                with suppress(error):
                    async with log.producer("out") as producer:
                        await producer.send(b"output")
                with pytest.raises(QuorumlogError, match="a producer failed"):
                    await consumer.commit()
                async for _ in consumer:
                    pass
        assert committed(cluster) == 0
        del cluster.scripts[Append]
        async with log.consumer("t", group="g") as consumer, log.producer("out") as producer:
            await relay(consumer, producer, 3)
        assert committed(cluster) == cluster.log("out").end == 3


@virtual
async def test_outputs_that_cancellation_drops_are_not_committed(cluster):
    await start(cluster)
    cluster.hold(Append)
    with trio.move_on_after(5):
        async with cluster.client() as log, log.consumer("t", group="g") as consumer, log.producer("out") as producer:
            await relay(consumer, producer, 3)
            await trio.sleep_forever()
    assert committed(cluster) == 0


@virtual
async def test_manual_commit_that_times_out_names_the_producers(cluster):
    await start(cluster)
    held = cluster.hold(Append)
    async with cluster.client() as log, log.producer("out") as producer:
        with suppress(OutcomeUnknown), trio.CancelScope() as scope:
            async with log.consumer("t", group="g", auto_commit=False) as consumer:
                await relay(consumer, producer, 1)
                with pytest.raises(OutcomeUnknown, match="producer"):
                    await consumer.commit()
                scope.cancel()
        assert committed(cluster) == 0 and held
        with pytest.raises(OutcomeUnknown):
            await producer.aclose()
