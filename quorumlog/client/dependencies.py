"""What the client takes from the outside world, besides the event loop's clock: a network, chance, the date, a name."""

import os
import socket
import time
from collections.abc import Callable
from functools import partial
from random import Random, SystemRandom
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from quorumlog.net.handshake import ClientHello
from quorumlog.net.sockets import connect_tcp
from quorumlog.net.stream import Connect


class ClientDependencies(Struct, frozen=True):
    connect: Connect
    random: Random
    wall_ms: Callable[[], int]
    name: Callable[[], str] = lambda: "client"  # by which people can tell the members of a group apart
    hello: ClientHello = ClientHello()  # which holds its token
    connect_with_token: Connect | None = None  # where that is not `connect`

    def with_token(self, token: str | None) -> Self:
        connect = self.connect_with_token if token and self.connect_with_token else self.connect
        return replace(self, connect=connect, hello=replace(self.hello, token=token))


def _wall_ms() -> int:
    return time.time_ns() // 1_000_000


def _host_and_pid() -> str:
    return f"{socket.gethostname()[:64]}-{os.getpid()}"


# These have no TLS, so they keep a token on this machine.
REAL_DEPENDENCIES = ClientDependencies(
    connect_tcp, SystemRandom(), _wall_ms, _host_and_pid, connect_with_token=partial(connect_tcp, loopback_only=True)
)
