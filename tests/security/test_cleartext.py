"""Beyond loopback a token is sent only over TLS. Addresses that stand for other machines lead to this one."""

import socket
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import trio

from quorumlog import AsyncClient, Client, Unavailable
from quorumlog.broker.process.securing import as_client
from quorumlog.config.credentials import Credentials
from quorumlog.config.settings import GatewaySettings
from quorumlog.gateway.http.clients import Clients
from quorumlog.gateway.native.standalone import StandaloneGateway
from quorumlog.gateway.routing.admission import Limits
from quorumlog.net import sockets
from quorumlog.runtime.clock import Clock
from tests.processes.support import call, failure
from tests.simulation.cluster import simulated
from tests.simulation.network import Port
from tests.simulation.process import Process

from .keys import TOKENS

TOKEN = TOKENS["root"]
REFUSAL = "a token is sent only over TLS.*--tls-ca.*--insecure"
NAMES = {"far.test": ["192.0.2.1"], "mixed.test": ["192.0.2.1", "127.0.0.1"], "localhost": ["192.0.2.1"]}


@pytest.fixture
def dialled(monkeypatch):
    """The hosts to which a connection was begun. None is made."""
    hosts, real = set(), socket.getaddrinfo

    async def connect(family, target):
        hosts.add(target[0])
        raise ConnectionRefusedError("connection refused")

    def resolve(name, port, **options):
        numeric = options | {"flags": socket.AI_NUMERICHOST}
        return [found for host in NAMES.get(name, [name]) for found in real(host, port, **numeric)]

    monkeypatch.setattr(sockets, "_connect", connect)
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return hosts


@pytest.mark.parametrize("host", ["192.0.2.1", "[2001:db8::1]", "[::ffff:192.0.2.1]", "far.test", "localhost"])
def test_client_refuses_at_once_with_the_cure(dialled, host):
    with Client(f"{host}:7460", token=TOKEN, timeout=float("inf")) as log, pytest.raises(Unavailable, match=REFUSAL):
        log.topics()
    assert not dialled


@pytest.mark.parametrize(
    ("host", "options", "reached"),
    [
        ("mixed.test", {}, "127.0.0.1"),
        ("[::1]", {}, "::1"),
        ("far.test", {"tls": True}, "192.0.2.1"),
        ("far.test", {"insecure": True}, "192.0.2.1"),
        ("far.test", {"token": ""}, "192.0.2.1"),
    ],
)
def test_client_dials_where_it_may(dialled, host, options, reached):
    async def main():
        async with AsyncClient(f"{host}:7460", **{"token": TOKEN, "timeout": 0.2} | options) as log:
            while not dialled:
                with pytest.raises(Unavailable):
                    await log.topics()

    trio.run(main)
    assert dialled == {reached}


def test_command_needs_the_flag_or_the_variable(dialled, monkeypatch):
    monkeypatch.setenv("QUORUMLOG_TOKEN", TOKEN)
    assert "--insecure" in failure("topic", "list", by=call, server="192.0.2.1:7460") and not dialled
    failure("topic", "list", "--insecure", "--timeout", "0.2", by=call, server="192.0.2.1:7460")
    monkeypatch.setenv("QUORUMLOG_INSECURE", "true")
    failure("topic", "list", "--timeout", "0.2", by=call, server="192.0.2.2:7460")
    assert dialled == {"192.0.2.1", "192.0.2.2"}


@pytest.fixture
def clear(rig, monkeypatch):
    """The simulated brokers have tokens and no TLS, and only broker 1 is on the client's machine."""
    for credentials in rig.credentials.values():
        credentials.identity = credentials.trust = None

    @contextmanager
    def network_of(cluster):
        port, heard = Port(cluster.network, "client", Process()), set()

        async def resolve(address):
            return [(socket.AF_INET, ("127.0.0.1" if address.host == "broker1" else "192.0.2.1", address))]

        async def connect(family, target):
            stream = await port.connect(target[1])

            async def send(data):
                heard.update([target[1].host] * (TOKEN.encode() in data))
                await stream.send(data)

            return SimpleNamespace(send=send, receive=stream.receive, close=stream.close)

        monkeypatch.setattr(sockets, "_resolve", resolve)
        monkeypatch.setattr(sockets, "_connect", connect)
        yield heard

    return network_of


@simulated()
async def test_address_learnt_from_the_cluster_gets_no_token(cluster, clear):
    with clear(cluster) as heard:
        async with AsyncClient("broker1:7460", token=TOKEN) as log:
            await log.create_topic("t", partitions=3)
            for number in range(6):
                await log.append("t", str(number), partition=number % 3)
            cluster[1].kill()
            await trio.sleep(1)
            cluster.tasks.start_soon(cluster.start)
            await log.append("t", "through an outage", partition=0)
    assert heard == {"broker1"}


@pytest.mark.parametrize("listener", ["native", "http"])
@pytest.mark.parametrize("insecure", [False, True])
@simulated()
async def test_gateway_passes_a_token_on_only_if_it_may(cluster, clear, listener, insecure):
    settings = GatewaySettings(listen="127.0.0.1:7470", server="broker2:7460", insecure=insecure)
    dependencies = as_client(settings, Credentials())

    async def admit(tasks):
        if listener == "http":
            clients = Clients(tasks, "broker2:7460", 30, dependencies, known_open=False)
            return await clients.admit("/v1/topics", f"Bearer {TOKEN}")
        arguments = settings.server, trio.sleep_forever, dependencies, Clock(), Limits(settings), Credentials()
        tasks.start_soon((gateway := StandaloneGateway(*arguments)).run)
        await cluster.until(lambda: gateway.objection() is None)
        return await gateway.admit(TOKEN)

    with clear(cluster) as heard:
        async with trio.open_nursery() as tasks:
            if insecure:
                await admit(tasks)
            else:
                with pytest.raises(Unavailable, match=REFUSAL):
                    await admit(tasks)
            tasks.cancel_scope.cancel()
    assert heard == ({"broker2"} if insecure else set())
