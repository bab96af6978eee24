"""What the client takes from the outside world, besides the event loop's clock: a network, chance, the date, a name."""

import os
import socket
import time
from collections.abc import Callable
from random import Random, SystemRandom

from msgspec import Struct

from ...protocol.handshake import ClientHello
from .connection import Connect
from .sockets import connect_tcp


class Surroundings(Struct, frozen=True):
    connect: Connect
    random: Random
    wall_ms: Callable[[], int]
    name: Callable[[], str] = lambda: "client"  # by which people can tell the members of a group apart
    hello: ClientHello = ClientHello()  # which holds its token


def _wall_ms() -> int:
    return time.time_ns() // 1_000_000


def _host_and_pid() -> str:
    return f"{socket.gethostname()[:64]}-{os.getpid()}"


REAL_SURROUNDINGS = Surroundings(connect_tcp, SystemRandom(), _wall_ms, _host_and_pid)
