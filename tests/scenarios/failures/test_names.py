"""Brokers whose names are slow to look up, or cannot be looked up."""

import errno
import os
import socket
from contextlib import ExitStack

import pytest
import trio

from quorumlog import Client
from quorumlog.broker.peers import link
from quorumlog.tools.local_cluster import free_ports
from tests.processes.support import started, values
from tests.security.keys import TOKENS, token_file
from tests.simulation.cluster import simulated
from tests.simulation.network import Port

from .support import CALM, writing

SLOW_RESOLVER = """
import socket, time

def resolve(host, *arguments, real=socket.getaddrinfo, **options):
    if host.endswith(".test"):
        time.sleep({delay_s})
        host = "127.0.0.1"
    return real(host, *arguments, **options)

socket.getaddrinfo = resolve
"""


@pytest.fixture
def resolver(monkeypatch):
    """By host: how long its look-up takes, or the error that a broker's dial ends in."""
    outcomes, connect = {}, Port.connect

    async def look_up_and_connect(port, address, *timeout_scope):
        if not isinstance(outcome := outcomes.get(address.host, 0), OSError):
            await trio.sleep(outcome)
        elif isinstance(port._host, int):
            raise outcome
        return await connect(port, address, *timeout_scope)

    monkeypatch.setattr(Port, "connect", look_up_and_connect)
    return outcomes


@pytest.mark.parametrize("delay_s", [1.2, 5])
@simulated(raft=CALM)
async def test_brokers_and_clients_wait_for_a_slow_look_up(cluster, resolver, delay_s):
    resolver.update({f"broker{n}": delay_s for n in cluster.brokers})
    for machine in cluster.machines:
        machine.kill()
    await cluster.start()
    async with writing(cluster) as writer:
        await writer.write()
        await writer.settled()


@pytest.mark.parametrize(
    ("error", "may_be_lost"),
    [
        (socket.gaierror(socket.EAI_AGAIN, "cannot look up the name"), False),
        (OSError(errno.EHOSTUNREACH, "No route to host"), True),
    ],
)
@simulated(raft=CALM)
async def test_log_and_status_say_why_a_dial_fails(cluster, resolver, monkeypatch, error, may_be_lost):
    logged = []
    monkeypatch.setattr(link.logger, "log", lambda _, text, *values: logged.append(text % values))
    resolver.update(broker2=error, broker3=error)
    cluster[2].kill()
    cluster[3].kill()
    await trio.sleep(10)
    async with cluster.client(only=1) as log:
        problems = {(it.kind, it.broker): it for it in (await log.status()).problems}
    assert logged.count(f"cannot link up with broker 2 at broker2:7460: {error.strerror}") == 1
    assert error.strerror in problems["broker_down", 2].cure
    assert ("no_controller", None) in problems and ("force-recover" in repr(problems)) == may_be_lost
    resolver.clear()


@pytest.mark.thorough
@pytest.mark.parametrize("delay_s", [1.2, 5])
def test_cluster_of_processes_forms_and_serves_through_a_gateway(tmp_path, delay_s):
    (tmp_path / "sitecustomize.py").write_text(SLOW_RESOLVER.format(delay_s=delay_s))
    (tokens := tmp_path / "tokens.toml").write_text(token_file())  # a gateway dials afresh for each token
    *ports, gateway = free_ports(4)
    names = [f"broker{n}.test:{port}" for n, port in enumerate(ports, 1)]
    peers = ",".join(f"{n}={name}" for n, name in enumerate(names, 1))
    commands = [f"gateway --listen 127.0.0.1:{gateway} --server {','.join(names)}"] + [
        f"serve --id {n} --data {tmp_path}/{n} --listen 127.0.0.1:{port} --peers {peers} --token-file {tokens}"
        for n, port in enumerate(ports, 1)
    ]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    with ExitStack() as stack:
        for command in commands:
            stack.enter_context(started(*command.split(), env=environment))
        log = stack.enter_context(Client(f"127.0.0.1:{gateway}", timeout=120, token=TOKENS["root"]))
        log.create_topic("t", partitions=3)
        for partition in range(3):
            log.append("t", "x", partition=partition)
        assert values(log, "t") == [b"x"] * 3
