"""Real brokers under far more load than they can absorb, with readers that have stalled and a follower that is paused.

`pytest -m thorough -s tests/processes/test_overload.py` prints the figures. Peak memory comes from Linux's /proc.
"""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from itertools import count
from pathlib import Path

import pytest
import trio
from msgspec.structs import replace

from quorumlog import AsyncClient
from quorumlog.net.framing import encode_frame
from quorumlog.net.handshake import GREETINGS, ClientHello, greet
from quorumlog.net.sockets import connect_tcp
from quorumlog.net.stream import receive
from quorumlog.protocol.addresses import Address
from quorumlog.protocol.batch import pack_batch
from quorumlog.protocol.columns import Columns
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.limits import KIB, MIB
from quorumlog.protocol.replies import ANSWERS, Appended
from quorumlog.protocol.requests import Append, Call, Fetch
from quorumlog.tools.local_cluster import ProcessCluster

from .support import MAX_WAIT_S, check_logs, connect, wait_until
from .web import Web, records_path

pytestmark = pytest.mark.thorough

BUDGET_MIB = 512  # the least that is allowed
PARTITIONS = 32
WRITERS = 48
STALLED_READERS = 12


@asynccontextmanager
async def connection_to(address):
    stream, frames, _ = await greet(connect_tcp, Address.parse(address), ClientHello(), GREETINGS)
    with closing(stream):
        yield stream, frames


def values_of(batch_mib):
    return [os.urandom(int(batch_mib * MIB / 2)) for _ in range(2)]


class Flood:
    """Writers that keep to a timetable whatever the broker answers. `sent` counts batches that a socket has taken."""

    def __init__(self, topic, batch_mib):
        self.sent = 0
        self.acknowledged = 0
        self._partitions = [PartitionId(topic.id, number) for number in range(PARTITIONS)]
        self._numbers = count(1)
        self._envelope, self._body = pack_batch(Columns((), values_of(batch_mib), (0,), ()))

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


async def measure_capacity(address, batch_mib):
    """In MiB/s, with writers that wait for their answers."""
    values, batches = values_of(batch_mib), PARTITIONS
    async with AsyncClient(address, timeout=MAX_WAIT_S) as log:
        await log.positions("t")
        began_s = trio.current_time()
        async with trio.open_nursery() as tasks:
            for number in range(batches):
                tasks.start_soon(lambda number=number: log.append_batch("t", values, partition=number))
        return batches * batch_mib / (trio.current_time() - began_s)


async def overload(cluster, topic, batch_mib, total_mib, mib_per_s):
    """Returns the rates at which batches were sent and acknowledged. A third go through the follower."""
    flood, addresses = Flood(topic, batch_mib), [cluster.address_of(broker) for broker in (1, 1, 2)]
    batches = round(total_mib / batch_mib / WRITERS)
    async with trio.open_nursery() as readers:
        for n in range(STALLED_READERS):
            readers.start_soon(flood.stall, addresses[n % 3])
        began_s = trio.current_time()
        async with trio.open_nursery() as writers:
            for n in range(WRITERS):
                writers.start_soon(flood.write, addresses[n % 3], batches, WRITERS * batch_mib / mib_per_s)
        elapsed_s = trio.current_time() - began_s
        readers.cancel_scope.cancel()
    return flood.sent * batch_mib / elapsed_s, flood.acknowledged * batch_mib / elapsed_s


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


@pytest.mark.parametrize(("disks", "batch_mib"), [("slow", 0.5), ("real", 7.9)])
def test_overloaded_broker_stays_under_its_memory_budget_and_holds_no_election(disks, batch_mib, monkeypatch):
    """With slow disks the load is ten times what they absorb. With real ones it is all that this machine can send."""
    monkeypatch.chdir(Path(__file__).parent)
    settings = {"memory_budget_mib": BUDGET_MIB, "election_timeout_ms": 2000}
    settings |= {"validator": "slow_disk:accept"} if disks == "slow" else {}
    with (
        ProcessCluster(3, settings=lambda broker: settings | {"priority": int(broker == 1)}) as cluster,
        connect(cluster.address) as client,
    ):
        topic = client.create_topic("t", partitions=PARTITIONS, retention_bytes=4 * MIB)
        wait_until(lambda: level_terms(client))
        capacity = trio.run(measure_capacity, cluster.address, batch_mib)
        terms, elections, idle_mib = (
            wait_until(lambda: level_terms(client)),
            elections_won(cluster),
            peak_mib(cluster, 1),
        )
        assert elections > PARTITIONS

        cluster.pause(3)
        offered, absorbed = trio.run(overload, cluster, topic, batch_mib, 2 * BUDGET_MIB, 20 * capacity)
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


def test_http_clients_that_stall_or_send_too_much_keep_a_broker_under_its_memory_budget():
    def status_of(method, path, body=None):
        with web.connection() as connection:
            connection.request(method, path, body, {"content-type": "application/json"})
            response = connection.getresponse()
            response.read()
            return response.status

    def stall(streams):
        request = f"GET {records_path('t')} HTTP/1.1\r\nHost: localhost\r\nAccept: text/event-stream\r\n\r\n"
        for _ in range(streams):
            sockets.enter_context(web.socket()).sendall(request.encode())

    with (
        ProcessCluster(1, settings={"memory_budget_mib": BUDGET_MIB}, http=True) as cluster,
        connect(cluster.address) as client,
        ExitStack() as sockets,
    ):
        web = Web(cluster.url_of(1))
        client.create_topic("t")
        with client.producer("t") as producer:
            for _ in range(320):
                producer.send(os.urandom(100 * KIB))
        stall(100)
        body = json.dumps({"records": [{"value": os.urandom(MIB).hex()} for _ in range(3)]})
        with ThreadPoolExecutor(40) as threads:
            statuses = set(threads.map(lambda _: status_of("POST", "/v1/topics/t/records", body), range(50)))
        assert statuses - {503} == {200}
        sockets.close()
        stall(6)
        for _ in range(20):
            assert status_of("GET", records_path("t", "limit=30")) == 200
        print(f"\npeak MiB under HTTP: {peak_mib(cluster, 1):.0f}")
        assert peak_mib(cluster, 1) < BUDGET_MIB
        check_logs(cluster)
