"""However many partitions have costly batches waiting, a broker checks few at a time, with other work between."""

from itertools import pairwise
from unittest.mock import patch

import pytest
import trio
from msgspec.structs import replace

from quorumlog.partitions.records.machine import RecordSequencer
from quorumlog.protocol.batch import envelope_for, pack_batch
from quorumlog.protocol.columns import Columns
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.limits import MIB
from quorumlog.protocol.replies import Appended
from quorumlog.protocol.requests import Append
from tests.protocol.kafka_batches import batch, raw_batch, record
from tests.simulation.checks.ledger import Ledger
from tests.simulation.cluster import simulated

PARTITIONS = 4


def native(*values):
    envelope, body = pack_batch(Columns((), values, (0,)))
    return replace(envelope, producer_id=-1).wrap(body)


def kafka(data):
    return envelope_for(data).wrap(data)


COSTLY = {
    "native bytes": lambda: native(bytes(4 * MIB)),
    "native records": lambda: native(*[b""] * 65_536),
    "Kafka's bytes": lambda: kafka(batch(bytes(4 * MIB), codec="zstd")),
    "Kafka's headers": lambda: kafka(raw_batch(record(0, b"", headers=[(b"", None)] * 65_536), 1, codec="zstd")),
}


async def checks_of(cluster, batches, earlier=()):
    """Hands the broker them all at once. Gives the turn of the loop in which each was checked, and its partition."""
    async with cluster.client() as log:
        topic = await log.create_topic("t", partitions=PARTITIONS)
        for number in range(PARTITIONS):
            await log.append("t", b"%d" % number, partition=number)
        for number, value in earlier:
            await log.append("t", value, partition=number)
    caller, admit = await cluster[1].node.gateway.admit(None), RecordSequencer.admit
    turn, checks, replies = 0, [], []

    def noting(sequencer, *arguments):
        checks.append((turn, sequencer._machine.partition))
        return admit(sequencer, *arguments)

    # The ledger would take these equal records for doubled ones.
    with patch.object(RecordSequencer, "admit", noting), patch.object(Ledger, "_take_records"):
        for number, data in batches:
            caller.route(Append(PartitionId(topic.id, number), data), replies.append)
        while len(checks) < len(batches) and turn < 1000:
            await trio.lowlevel.checkpoint()
            turn += 1
        await cluster.until(lambda: len(replies) == len(batches))
    assert all(isinstance(reply, Appended) for reply in replies)
    return checks


@pytest.mark.parametrize("kind", COSTLY)
@simulated(brokers=1)
async def test_costly_batches_of_many_partitions_have_turns_of_the_loop_between_them(cluster, kind):
    data = COSTLY[kind]()
    checks = await checks_of(cluster, [(number, data) for number in range(PARTITIONS)])
    assert min(later - earlier for (earlier, _), (later, _) in pairwise(checks)) >= 4


@simulated(brokers=1)
async def test_ordinary_batches_are_checked_at_once(cluster):
    checks = await checks_of(cluster, [(n % PARTITIONS, native(*[bytes(100)] * 100)) for n in range(100)])
    assert max(turn for turn, _ in checks) <= 1


@simulated(brokers=1)
async def test_flooded_partitions_take_turns_behind_one_that_asks_for_little(cluster):
    costly = [(number, COSTLY["native bytes"]()) for number in (1, 2)] * 3
    order = [number for _, number in await checks_of(cluster, [*costly, *[(0, native(bytes(MIB // 2)))] * 6])]
    assert order[-4:] in ([1, 2, 1, 2], [2, 1, 2, 1])


@simulated(brokers=1)
async def test_what_a_partition_had_in_quiet_times_does_not_keep_it_behind_a_flood(cluster):
    costly, earlier = COSTLY["native bytes"](), [(0, bytes([n]) * MIB) for n in range(32)]
    checks = await checks_of(cluster, [*[(1, costly)] * 6, (0, costly), (0, native(b"small"))], earlier)
    assert [number for _, number in checks][-2:] == [1, 1]
