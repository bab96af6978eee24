"""Secured brokers, gateways and clients on the simulated network."""

from contextlib import asynccontextmanager
from functools import partial

import trio

from quorumlog.broker.peers.proof import PeerNetwork
from quorumlog.client.dependencies import NS_PER_MS, ClientDependencies
from quorumlog.client.internal import embedded_client
from quorumlog.config.certificates import trusting
from quorumlog.config.credentials import Credentials, FileCredentials
from quorumlog.config.settings import Settings
from quorumlog.gateway.native.standalone import StandaloneGateway
from quorumlog.gateway.routing.admission import Limits
from quorumlog.net.connection import Connection
from quorumlog.net.handshake import ClientHello
from quorumlog.net.tls import connect_tls
from quorumlog.runtime.clock import Clock
from tests.simulation.network import Port, address_of
from tests.simulation.process import EPOCH_MS, Process

from .keys import TOKENS, Keys

GATEWAY = 9
HOSTS = [address_of(n).host for n in (1, 2, 3, GATEWAY)]


def credentials_of(keys, broker=1, **changes):
    return FileCredentials(Settings(advertise=address_of(broker), **keys.tls | {"token_file": keys.tokens} | changes))


class Rig:
    def __init__(self, folder):
        self.keys = Keys(folder, HOSTS)
        self.credentials = {broker: credentials_of(self.keys, broker) for broker in (1, 2, 3)}

    def reload(self, *brokers):
        for broker in 2 * (brokers or (1, 2, 3)):
            self.credentials[broker].refresh()

    def dependencies(self, cluster, host, token=None, ca=True):
        connect = Port(cluster.network, host, Process()).connect
        if ca:
            connect = partial(connect_tls, connect, trusting(self.keys.ca if ca is True else ca))
        hello = ClientHello(token=TOKENS.get(token, token))
        return ClientDependencies(connect, cluster.random_for(host), lambda: EPOCH_MS * NS_PER_MS, hello=hello)

    def client(self, cluster, token, *, via=None, ca=True):
        """`token` is a name in the file, or a secret. With `via`, it can reach only that broker, or the gateway."""
        host = f"client{len(cluster.clients) + 1}"
        cluster.clients.append(host)
        seeds = [via] if via else cluster.brokers
        cluster.network.cut([host], [broker for broker in cluster.brokers if broker not in seeds])
        servers = ",".join(str(address_of(n)) for n in seeds)
        return embedded_client(servers, 30, self.dependencies(cluster, host, token, ca))

    def dialler(self, cluster, credentials):
        """The `connect` of a broker that has these credentials."""
        return PeerNetwork(Port(cluster.network, "stranger", Process()), credentials).connect

    async def start_gateway(self, cluster, dependencies=None):
        port, credentials = Port(cluster.network, GATEWAY, Process()), Credentials()
        port.listen()
        credentials.identity = self.credentials[1].identity
        dependencies = dependencies or self.dependencies(cluster, GATEWAY)
        servers = [address_of(n) for n in cluster.brokers]
        gateway = StandaloneGateway(servers, port.accept, dependencies, Clock(), Limits(Settings()), credentials)
        cluster.tasks.start_soon(gateway.run)
        await cluster.until(lambda: gateway.objection() != "the gateway is starting")
        return gateway

    async def entrance(self, cluster, way):
        """Makes the topics `orders` and `payroll`, and gives the `via` of this way to the leader of the first."""
        async with self.client(cluster, "root") as root:
            for topic in ("orders", "payroll"):
                await root.create_topic(topic)
                await root.append(topic, f"{topic} 0")
        if way == "gateway":
            await self.start_gateway(cluster)
        leader = cluster.leader(cluster.partition_id("orders"))
        return {"leader": leader, "forwarded": leader % 3 + 1, "gateway": GATEWAY}[way]

    @asynccontextmanager
    async def asking(self, cluster, token, via):
        """Sends requests as they are, with none of a client's look-ups before them."""
        dependencies = self.dependencies(cluster, "raw", token)
        connection = await Connection.open(dependencies.connect, address_of(via), dependencies.hello)

        async def ask(request):
            replies = []
            connection.call(request, replies.append)
            return (await cluster.until(lambda: replies))[0]

        async with trio.open_nursery() as tasks:
            tasks.start_soon(connection.run)
            yield ask
            connection.close()
