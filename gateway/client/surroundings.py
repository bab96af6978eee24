"""What the client takes from the outside world, besides the event loop's clock: a network, chance and the date."""

import time
from collections.abc import Callable
from random import Random, SystemRandom

from msgspec import Struct

from .connection import Connect
from .sockets import connect_tcp


class Surroundings(Struct, frozen=True):
    connect: Connect
    random: Random
    wall_ms: Callable[[], int]


def _wall_ms() -> int:
    return time.time_ns() // 1_000_000


REAL_SURROUNDINGS = Surroundings(connect_tcp, SystemRandom(), _wall_ms)
