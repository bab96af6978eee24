"""The costliest batches that are legal, from many connections to many partitions at once, cause no election."""

from contextlib import ExitStack

import pytest
import trio
from msgspec.structs import replace

from quorumlog.net.framing import encode_frame
from quorumlog.net.stream import receive
from quorumlog.protocol.batch import NO_PRODUCER, pack_batch
from quorumlog.protocol.columns import Columns
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.limits import MAX_BATCH_RECORDS
from quorumlog.protocol.replies import ANSWERS, Appended, Pulse
from quorumlog.protocol.requests import Append, Call
from quorumlog.tools.local_cluster import ProcessCluster
from tests.processes.support import check_logs, connect, wait_until
from tests.processes.test_overload import connection_to, elections_won, level_terms
from tests.protocol.kafka_batches import raw_batch, record

from .raw import Raw, produce_fields

pytestmark = pytest.mark.thorough

PARTITIONS = 32  # each has a connection of its own, and every other one goes through a follower
FLOOD_MAX_WAIT_S = 150  # any one answer may come after all the others
VALUE, HEADERS = bytes(80), [(b"hh", b"vv")] * 4


def flood_as_kafka(cluster, topic):
    records = b"".join(record(n, VALUE, b"k", HEADERS) for n in range(MAX_BATCH_RECORDS))
    data = raw_batch(records, MAX_BATCH_RECORDS, codec="zstd")
    with ExitStack() as stack:
        connections = [stack.enter_context(Raw(cluster.kafka_address_of(1 + n % 2))) for n in range(PARTITIONS)]
        for it in connections:
            it.socket.settimeout(FLOOD_MAX_WAIT_S)
        waits = [it.send("Produce", 8, **produce_fields(topic.name, data, n)) for n, it in enumerate(connections)]
        return [it for wait in waits if (it := wait().responses[0].partition_responses[0]).error_code]


def flood_natively(cluster, topic):
    headers = tuple((name.decode(), data) for name, data in HEADERS)
    envelope, body = pack_batch(Columns(*([it] * MAX_BATCH_RECORDS for it in (b"k", VALUE, 0, headers))))
    data, failures = replace(envelope, producer_id=NO_PRODUCER).wrap(body), []

    async def append(number, send_at_s):
        async with connection_to(cluster.address_of(1 + number % 2)) as (stream, frames):
            await trio.sleep_until(send_at_s)
            await stream.send(encode_frame(Call(1, Append(PartitionId(topic.id, number), data))))
            while not (replies := [it.reply for it in frames.drain(ANSWERS) if not isinstance(it.reply, Pulse)]):
                frames.feed(await receive(stream))
            failures.extend(it for it in replies if not isinstance(it, Appended))

    async def main():
        send_at_s = trio.current_time() + 1  # so that most have connected, and send together
        with trio.fail_after(FLOOD_MAX_WAIT_S):
            async with trio.open_nursery() as tasks:
                for number in range(PARTITIONS):
                    tasks.start_soon(append, number, send_at_s)

    trio.run(main)
    return failures


@pytest.mark.parametrize("flood", [flood_as_kafka, flood_natively])
def test_flood_of_the_costliest_batches_causes_no_election(flood):
    """The timeout is ten times what one batch takes on an idle machine, and far less than all of them take in a row."""
    with (
        ProcessCluster(
            3, kafka=True, settings=lambda n: {"election_timeout_ms": 3000, "priority": int(n == 1)}
        ) as cluster,
        connect(cluster.address) as client,
    ):
        topic = client.create_topic("t", partitions=PARTITIONS)
        terms, elections = wait_until(lambda: level_terms(client)), elections_won(cluster)
        failures = flood(cluster, topic)
        assert wait_until(lambda: level_terms(client)) == terms
        assert elections_won(cluster) == elections
        assert failures == []
        check_logs(cluster)
