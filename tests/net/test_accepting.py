"""What every listener asks of the kernel. `python -m tests.chaos.addresses` shows that it has the effect."""

import socket

import trio

from quorumlog.net.accepting import next_connection


def test_accepted_connection_is_probed_when_it_is_idle():
    with (
        socket.create_server(("127.0.0.1", 0)) as listening,
        socket.create_connection(listening.getsockname()),
        trio.run(next_connection, listening) as accepted,
    ):
        idle = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE
        assert accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert accepted.getsockopt(socket.IPPROTO_TCP, idle) == 30
