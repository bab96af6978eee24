"""One run's cluster and programs, and the ways to look at them and to stop them."""

from contextlib import asynccontextmanager, suppress
from itertools import count

import trio
from msgspec import Struct

from quorumlog import OutcomeUnknown, QuorumlogError, Unavailable
from tests.simulation.checks.violation import Violation

from .evidence import INPUTS, TOPICS, Evidence
from .programs import SESSION_TIMEOUT_S

MAX_WAIT_S = 60
WEEK_MS = 7 * 86_400_000


class Row(Struct):
    id: int
    key: bytes
    value: bytes
    run: int | None = None  # of the relay that first took it


class World:
    def __init__(self, cluster, scratch):
        self.cluster = cluster
        self.scratch = scratch
        self.random = cluster.random_for("world")
        self.count = cluster.trace.count
        self.evidence = Evidence()
        self.outbox = []
        self.checkpoint = None
        self.open = True  # new inputs arrive
        self._running = {}  # each program's cancel scope, by its host
        self._held_back = False
        self._serials = count(1)

    def new_serial(self):
        return next(self._serials)

    def new_value(self, kind):
        """Long enough that a few fill a segment."""
        return b"%s %d " % (kind, self.new_serial()) + self.random.randbytes(60).hex().encode()

    async def sleep(self, least_s, most_s):
        await trio.sleep(self.random.uniform(least_s, most_s))

    def operator(self):
        return self.cluster.client(timeout=MAX_WAIT_S)

    async def create_inputs(self, log):
        replicas = self.random.choice([None, None, 1])
        await log.create_topic(INPUTS, partitions=2, replicas=replicas, retention_ms=WEEK_MS, segment_bytes=1024)

    async def fill_outbox(self):
        while True:
            await self.sleep(0, 1)
            if self.open:
                value = self.new_value(b"row")
                self.outbox.append(Row(int(value.split()[1]), b"order-%d" % self.random.randrange(4), value))

    async def supervise(self, program):
        while True:
            await self.sleep(0.1, 1.5)
            if self._held_back:
                continue
            host = f"{program.__name__}-{self.new_serial()}"
            with trio.CancelScope() as self._running[host]:
                try:
                    async with self.cluster.client(name=host, timeout=8) as log:
                        await program(self, log)
                except QuorumlogError as error:
                    self.count("program failed", host, str(error))
            del self._running[host]

    def kill_programs(self, chance=1):
        """kill -9. The network goes first, since cancelling lets a client flush and commit, and a crash does not."""
        for host, scope in self._running.items():
            if self.random.random() < chance:
                self.cluster.network.cut([host], range(1, 10))
                scope.cancel()
                self.count("program killed", host)

    @asynccontextmanager
    async def programs_cut_off(self):
        """Nothing is written within the block. Gives what is stored as it begins."""
        self._held_back = True
        with self.cluster.network.cutting(list(self._running), self.cluster.brokers):
            await trio.sleep(SESSION_TIMEOUT_S / 4)
            yield await self.audit()
        self._held_back = False

    async def read_all(self):
        async with self.operator() as log:
            return {topic: [record.value async for record in log.read(topic)] for topic in TOPICS}

    async def audit(self):
        """Each topic's values, once they have passed the rules."""
        due = {topic: set(self.evidence.due[topic]) for topic in TOPICS}
        stored = await self.read_all()
        self.evidence.audit(stored, due)
        return stored

    async def until_whole(self):
        """Until `status --check` would pass, and no replica is on its way to another broker."""
        faults = "no answer"
        async with self.operator() as log:
            with trio.move_on_after(MAX_WAIT_S):
                while True:
                    await trio.sleep(0.5)
                    with suppress(Unavailable, OutcomeUnknown):
                        faults = [it.message for it in (await log.status()).problems if it.severity != "notice"]
                        if not faults and self._all_placed():
                            return
        raise Violation("the cluster heals", f"after {MAX_WAIT_S} s, {faults}")

    def _all_placed(self):
        states = [machine.node and machine.node.catalog.state for machine in self.cluster.members]
        disks = {machine.id: machine.disk_id for machine in self.cluster.members}
        return all(
            state
            and {n: it.disk_id for n, it in state.brokers.items()} == disks
            and not any(it.moving or it.queued for _, it in state.placements())
            for state in states
        )
