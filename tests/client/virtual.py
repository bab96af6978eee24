"""A fake cluster in memory, under trio's mock clock."""

import functools
import inspect
from random import Random

import trio
import trio.testing

from quorumlog.client.dependencies import NS_PER_MS, ClientDependencies
from quorumlog.client.internal import embedded_client
from quorumlog.net.sockets import client_timeout_scope

from .fake_cluster import FakeCluster, Session

EPOCH_MS = 1_700_000_000_000


class MemoryStream:
    def __init__(self, cluster, broker):
        self._incoming = trio.testing.MemoryReceiveStream()
        self._session = Session(cluster, broker, self._incoming.put_data, self._incoming.put_eof)

    async def send(self, data):
        await trio.lowlevel.checkpoint()
        self._session.feed(data)

    async def receive(self, max_bytes):
        return bytes(await self._incoming.receive_some(max_bytes))

    def close(self):
        self._session.close()


class VirtualCluster(FakeCluster):
    """Three brokers, and a topic `t` of one partition."""

    def __init__(self):
        super().__init__({broker: f"broker{broker}:7460" for broker in (1, 2, 3)})
        self.silence_ms = 10**9  # it sends no pulses
        self.down = set()
        self.unreachable = set()
        self.create("t")

    def client(self, servers="broker1:7460", timeout=30):
        dependencies = ClientDependencies(
            self._connect, Random(0), lambda: (EPOCH_MS + int(trio.current_time() * 1000)) * NS_PER_MS
        )
        return embedded_client(servers, timeout, dependencies)

    def kill(self, broker):
        self.down.add(broker)
        self.disconnect(broker)

    async def _connect(self, address):
        broker = int(address.host.removeprefix("broker"))
        with client_timeout_scope():
            await trio.sleep(float("inf") if broker in self.unreachable else 0)
        if broker in self.down:
            raise ConnectionRefusedError("connection refused")
        return MemoryStream(self, broker)


def virtual(test):
    """Run an async test in virtual time. It gets a cluster, and a client of it if it takes `log`."""
    signature = inspect.signature(test)

    async def main(parameters):
        cluster = VirtualCluster()
        with trio.fail_after(100_000):
            if "log" not in signature.parameters:
                return await test(cluster, **parameters)
            async with cluster.client() as log:
                return await test(cluster, log, **parameters)

    @functools.wraps(test)
    def run(**parameters):
        trio.run(main, parameters, clock=trio.testing.MockClock(autojump_threshold=0))

    kept = [each for each in signature.parameters.values() if each.name not in ("cluster", "log")]
    run.__signature__ = signature.replace(parameters=kept)
    return run


async def settle():
    """Let every task run until it is blocked, in no virtual time."""
    await trio.testing.wait_all_tasks_blocked()


class Background:
    """A call in a task of its own. `outcome` becomes its result or its exception."""

    def __init__(self, nursery, call):
        self.outcome = None
        self.scope = trio.CancelScope()
        nursery.start_soon(self._run, call)

    async def _run(self, call):
        with self.scope:
            try:
                self.outcome = await call
            except Exception as error:
                self.outcome = error


async def begin(nursery, call):
    background = Background(nursery, call)
    await settle()
    return background
