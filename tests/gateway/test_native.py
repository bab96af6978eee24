"""Clients that ask for more than the client library ever would, on the simulated cluster."""

import pytest
import trio

from quorumlog.gateway.native import connection as native
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.limits import KIB, MAX_PACKED_BYTES
from quorumlog.protocol.replies import Code, Span
from quorumlog.protocol.requests import Append, Fetch, Positions, TransferLeader
from tests.simulation.cluster import simulated
from tests.simulation.raw import Raw


async def new_partition(cluster, log):
    await log.create_topic("t")
    await log.positions("t")
    return cluster.partition_id("t")


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(native, "WINDOW_BYTES", 64 * KIB)
    monkeypatch.setattr(native, "MAX_WAITING_CALLS", 500)


@simulated()
async def test_waiting_fetches_are_capped_and_never_block_other_calls(cluster):
    async with cluster.client() as log:
        partition = await new_partition(cluster, log)
    raw = await Raw.connect(cluster, cluster.leader(partition))
    await raw.send(*[Fetch(partition, 0, KIB, wait=True)] * 501, Positions(partition))
    assert "up to" in (await raw.reply()).message
    assert await raw.reply() == Span(0, 0)


@simulated()
async def test_pushes_to_a_client_that_is_not_reading_lose_their_batches(cluster):
    async with cluster.client() as log:
        partition = await new_partition(cluster, log)
        raw = await Raw.connect(cluster, cluster.leader(partition))
        await raw.send(*[Fetch(partition, 0, 64 * KIB, wait=True)] * 400)
        await trio.sleep(1)
        await log.append("t", cluster.random_for("value").randbytes(60 * KIB))
    replies = [await raw.reply() for _ in range(400)]
    assert {reply.end for reply in replies} == {1}
    pushed_bytes = sum(len(batch) for reply in replies for batch in reply.batches)
    assert 0 < pushed_bytes < cluster.shape.weather.window_bytes + 3 * 64 * KIB


@simulated()
async def test_nothing_that_could_outgrow_a_frame_is_logged_or_forwarded(cluster):
    async with cluster.client() as log:
        partition = await new_partition(cluster, log)
    raw = await Raw.connect(cluster, cluster.leader(partition) % 3 + 1)
    since_s = cluster.now_s
    await raw.send(Append(partition, bytes(MAX_PACKED_BYTES + 1)))
    assert "limit of 8 MiB" in (await raw.reply()).message
    await raw.send(TransferLeader(PartitionId("x" * 100 * KIB, 0), 1))
    assert (await raw.reply()).code is Code.REJECTED
    assert (
        sum(len(data) for s in cluster.network.streams if s.host != "raw" for at_s, data in s.sent if at_s >= since_s)
        < 50 * KIB
    )
