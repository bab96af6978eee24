"""`python -m tests.chaos.addresses`: what loopback cannot show, in network namespaces of its own. It needs root.

A broker listens on `[::]`. Clients of each of its listeners vanish, and a token is kept from crossing in the clear.
"""

import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from quorumlog import Client, Unavailable
from quorumlog.net.handshake import ClientHello, encode_hello
from tests.kafka.raw import Closed, Raw
from tests.processes.support import COMMAND, wait_until

from .network import Namespaces, isolated, run_isolated

NATIVE, HTTP, KAFKA = 7460, 7480, 7490
MAX_CONNECTIONS = 5
TIMEOUT_S = 300


def main():
    network = Namespaces()
    address, there = network.add(1)
    host = address.rpartition(":")[0]

    def connections():
        """Those that the broker has from the clients' host."""
        listed = subprocess.check_output([*there, "ss", "-Htn", "state", "established"], text=True)
        return [line for line in listed.splitlines() if "[::1]" not in line and line.count(host) < 2]

    def has_room():
        with suppress(Unavailable), Client(f"{host}:{NATIVE}", timeout=1) as log:
            return log.topics()

    with ExitStack() as stack:
        data = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        flags = f"--listen [::]:{NATIVE} --advertise {host}:{NATIVE} --http [::]:{HTTP} --kafka [::]:{KAFKA}"
        flags += f" --kafka-advertise {host}:{KAFKA} --insecure --data {data}"
        limit = ["env", f"QUORUMLOG_MAX_CONNECTIONS={MAX_CONNECTIONS}"]
        broker = stack.enter_context(subprocess.Popen([*there, *limit, *COMMAND, "serve", *flags.split()]))
        stack.callback(broker.kill)

        with Client(f"{host}:{NATIVE}", token="a-token", insecure=True) as log:
            log.create_topic("t")
        with Client(f"{host}:{NATIVE}", token="a-token") as log, pytest.raises(Unavailable, match="only over TLS"):
            log.topics()
        print("Every address of [::] is served, and the token stayed here.", flush=True)

        events = stack.enter_context(socket.create_connection((host, HTTP)))  # the broker keeps sending on this one
        events.sendall(
            b"GET /v1/topics/t/partitions/0/records HTTP/1.1\r\nhost: b\r\naccept: text/event-stream\r\n\r\n"
        )
        assert events.recv(12) == b"HTTP/1.1 200"
        native = stack.enter_context(socket.create_connection((host, NATIVE)))
        native.sendall(encode_hello(ClientHello()))
        assert b"unwelcome" not in native.recv(1000)
        while has_room():
            with suppress(Closed):  # the probe's own slot may not be free yet
                stack.enter_context(Raw(f"{host}:{KAFKA}")).call("ApiVersions", 0)
        wait_until(lambda: len(connections()) >= 3)

        subprocess.run(["ip", "link", "set", "switch", "down"], check=True)
        wait_until(lambda: not connections())
        subprocess.run(["ip", "link", "set", "switch", "up"], check=True)
        wait_until(has_room)
        print("The slots of the clients that vanished have come back.")


if __name__ == "__main__":
    sys.exit(main() if isolated() else run_isolated(["-m", __spec__.name], TIMEOUT_S))
