"""Real brokers under far more load than they can absorb, with readers that have stalled and a follower that is paused.

`pytest -m thorough -s tests/cluster/test_overload.py` prints the figures. Peak memory comes from Linux's /proc.
"""

import os
import re
from contextlib import asynccontextmanager, closing, suppress
from itertools import count
from pathlib import Path

import pytest
import trio
from msgspec.structs import replace

from quorumlog import AsyncClient
from quorumlog.broker.local_cluster import LocalCluster
from quorumlog.gateway.client.connection import greet, receive
from quorumlog.gateway.client.sockets import connect_tcp
from quorumlog.protocol.addresses import Address
from quorumlog.protocol.batch import pack_batch
from quorumlog.protocol.columns import Columns
from quorumlog.protocol.framing import encode_frame
from quorumlog.protocol.handshake import GREETINGS, ClientHello
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.limits import KIB, MIB
from quorumlog.protocol.replies import ANSWERS, Appended
from quorumlog.protocol.requests import Append, Call, Fetch

from .support import PATIENCE_S, check_logs, connect, wait_until

pytestmark = pytest.mark.thorough

BUDGET_MIB = 256
PARTITIONS = 32
BATCH_MIB = 0.5
WRITERS = 48
STALLED_READERS = 12


@asynccontextmanager
async def connection_to(address):
    stream, frames, _ = await greet(connect_tcp, Address.parse(address), ClientHello(), GREETINGS)
    with closing(stream):
        yield stream, frames


class Flood:
    """Writers that keep to a timetable whatever the broker answers. `sent` counts batches that a socket has taken."""

    def __init__(self, topic):
        self.sent = 0
        self.acknowledged = 0
        self._partitions = [PartitionId(topic.id, number) for number in range(PARTITIONS)]
        self._numbers = count(1)
        self._envelope, self._body = pack_batch(Columns((), [os.urandom(int(BATCH_MIB * MIB))], (0,), ()))

    async def write(self, address, batches, interval_s):
        async with connection_to(address) as (stream, frames), trio.open_nursery() as tasks:
            tasks.start_soon(self._hear, stream, frames)
            began_s = trio.current_time()
            for turn in range(batches):
                await trio.sleep_until(began_s + turn * interval_s)
                number = next(self._numbers)
                batch = replace(self._envelope, producer_id=number, epoch=0, sequence=0).wrap(self._body)
                await stream.send(encode_frame(Call(number, Append(self._partitions[number % PARTITIONS], batch))))
                self.sent += 1
            tasks.cancel_scope.cancel()

    async def stall(self, address):
        """It asks for every partition again and again, reads nothing, and comes back when it is dropped."""
        while True:
            with suppress(OSError):
                async with connection_to(address) as (stream, _):
                    while True:
                        for partition in self._partitions:
                            await stream.send(encode_frame(Call(next(self._numbers), Fetch(partition, 0, 4 * MIB))))
                        await trio.sleep(0.5)

    async def _hear(self, stream, frames):
        while True:
            self.acknowledged += sum(isinstance(answer.reply, Appended) for answer in frames.drain(ANSWERS))
            frames.feed(await receive(stream))


async def measure_capacity(address):
    """In MiB/s, with writers that wait for their answers."""
    value, batches = os.urandom(int(BATCH_MIB * MIB)), PARTITIONS
    async with AsyncClient(address, timeout=PATIENCE_S) as log:
        await log.positions("t")
        began_s = trio.current_time()
        async with trio.open_nursery() as tasks:
            for number in range(batches):
                tasks.start_soon(lambda number=number: log.append("t", value, partition=number))
        return batches * BATCH_MIB / (trio.current_time() - began_s)


async def overload(cluster, topic, total_mib, mib_per_s):
    """Returns the rates at which batches were sent and acknowledged. A third go through the follower."""
    flood, addresses = Flood(topic), [cluster.address_of(broker) for broker in (1, 1, 2)]
    batches = round(total_mib / BATCH_MIB / WRITERS)
    async with trio.open_nursery() as readers:
        for n in range(STALLED_READERS):
            readers.start_soon(flood.stall, addresses[n % 3])
        began_s = trio.current_time()
        async with trio.open_nursery() as writers:
            for n in range(WRITERS):
                writers.start_soon(flood.write, addresses[n % 3], batches, WRITERS * BATCH_MIB / mib_per_s)
        elapsed_s = trio.current_time() - began_s
        readers.cancel_scope.cancel()
    return flood.sent * BATCH_MIB / elapsed_s, flood.acknowledged * BATCH_MIB / elapsed_s


def peak_mib(cluster, broker):
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{cluster.pid(broker)}/status").read_text())[1]) / KIB


def level_terms(client):
    """Of every partition, once broker 1 leads them all and has every replica in sync."""
    status = client.status()
    if status.controller == 1 and all(it.leader == 1 and len(it.in_sync) == 3 for it in status.partitions):
        return [it.term for it in status.partitions]
    return None


def elections_won(cluster):
    """The logs also tell of the catalog and the coordinator of groups."""
    return sum(cluster.log_file(broker).read_text().count("leading in term") for broker in cluster.ids)


@pytest.mark.parametrize("disks", ["slow", "real"])
def test_overloaded_broker_stays_under_its_memory_budget_and_holds_no_election(disks, monkeypatch):
    """With slow disks the load is ten times what they absorb. With real ones it is all that this machine can send."""
    monkeypatch.chdir(Path(__file__).parent)
    settings = {"memory_budget_mib": BUDGET_MIB, "election_timeout_ms": 2000}
    settings |= {"validator": "slow_disk:accept"} if disks == "slow" else {}
    with (
        LocalCluster(3, settings=lambda broker: settings | {"priority": int(broker == 1)}) as cluster,
        connect(cluster.address) as client,
    ):
        topic = client.create_topic("t", partitions=PARTITIONS, retention_bytes=4 * MIB)
        wait_until(lambda: level_terms(client))
        capacity = trio.run(measure_capacity, cluster.address)
        terms, elections, idle_mib = (
            wait_until(lambda: level_terms(client)),
            elections_won(cluster),
            peak_mib(cluster, 1),
        )
        assert elections > PARTITIONS

        cluster.pause(3)
        offered, absorbed = trio.run(overload, cluster, topic, 4 * BUDGET_MIB, 20 * capacity)
        cluster.resume(3)
        ack = client.append("t", b"after", partition=0)
        assert wait_until(lambda: level_terms(client)) == terms
        assert [record.value for record in client.read("t", partition=0, start=ack.position, limit=1)] == [b"after"]

        peaks_mib = [round(peak_mib(cluster, broker)) for broker in cluster.ids]
        print(f"\n{disks} disks, MiB/s: capacity {capacity:.1f}, offered {offered:.1f}, absorbed {absorbed:.1f}")
        print(f"peak MiB of each broker: {peaks_mib}, from {idle_mib:.0f}, with a budget of {BUDGET_MIB}")
        assert max(peaks_mib) < BUDGET_MIB
        assert elections_won(cluster) == elections
        assert absorbed > 0
        if disks == "slow":
            assert offered >= 10 * max(capacity, absorbed)
        check_logs(cluster)
