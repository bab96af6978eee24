"""A writer that remembers every ack, and the check with which each scripted failure ends."""

from contextlib import asynccontextmanager
from itertools import count

import trio

from quorumlog.partitions.raft.settings import RaftSettings

# Idle heartbeats are most of what a simulated second costs.
CALM = RaftSettings(heartbeat_interval_s=0.25)


class Writer:
    """It appends unique values to topic "t". `acked` has them by partition and position."""

    def __init__(self, cluster, log):
        self.log = log
        self.acked = {}
        self._cluster = cluster
        self._numbers = count()
        self._random = cluster.random_for("values")

    @property
    def partition(self):
        return self._cluster.partition_id("t")

    def new_value(self, size_bytes=0):
        label = b"%d " % next(self._numbers)
        return label + self._random.randbytes(max(0, size_bytes - len(label)))

    async def write(self, size_bytes=0, *, records=1, partition=0, log=None, **options):
        values = [self.new_value(size_bytes) for _ in range(records)]
        ack = await (log or self.log).append_batch("t", values, partition=partition, **options)
        for position, value in enumerate(values, ack.position):
            assert self.acked.setdefault((partition, position), value) == value
        return ack

    @asynccontextmanager
    async def load(self, size_bytes=0, pause_s=0.1):
        async def keep_writing():
            while not ending.is_set():
                await self.write(size_bytes)
                await trio.sleep(pause_s)

        ending = trio.Event()
        async with trio.open_nursery() as tasks:
            tasks.start_soon(keep_writing)
            yield
            ending.set()

    async def settled(self):
        """The first partition's leader, once that is the preferred broker and every replica is level with it."""
        await self._cluster.until(lambda: self._is_level(self.partition))
        await trio.sleep(3 * self._cluster.timeout_s)
        return self._cluster.leader(self.partition)

    async def check_every_replica(self):
        """Each acknowledged record that retention has kept is on every broker, once and where its ack said."""
        cluster = self._cluster
        assert self.acked
        await cluster.start()
        for number in sorted({partition for partition, _ in self.acked}):
            partition = cluster.partition_id("t", number)
            await cluster.until(lambda partition=partition: self._is_level(partition))
            for broker in cluster.brokers:
                async with cluster.client(only=broker) as log:
                    await self._check_own_copy(log, number, cluster.referee.ledgers[partition])

    async def _check_own_copy(self, log, number, ledger):
        found = {it.position: it.value async for it in log.read("t", partition=number, consistency="local")}
        assert list(found) == list(range(ledger.start_position, len(ledger.values)))
        assert len(set(found.values())) == len(found)
        for (partition, position), value in self.acked.items():
            if partition == number and position >= ledger.start_position:
                assert found[position] == value

    def _is_level(self, partition):
        cluster = self._cluster
        logs = [replica.raft.log for replica in cluster.replicas(partition).values()]
        indexes = {index for log in logs for index in (log.commit_index, log.durable_index, log.last_index)}
        return cluster.leader(partition) and len(logs) == len(cluster.brokers) and len(indexes) == 1


@asynccontextmanager
async def writing(cluster, *, only=None, timeout=30, **topic):
    """A Writer on a new topic. Leaving starts any broker that is down, and checks every replica."""
    async with cluster.client(only=only, timeout=timeout) as log:
        await log.create_topic("t", **topic)
        await log.positions("t")
        writer = Writer(cluster, log)
        yield writer
    await writer.check_every_replica()


def record_elections(cluster, partition=None):
    """A list that gets the winner and the term of each election from now on."""
    won = []

    def note(broker, where, term):
        if partition in (None, where):
            won.append((broker, term))

    cluster.trace.listeners["election"].append(note)
    return won


def others(cluster, broker):
    return [other for other in cluster.brokers if other != broker]
