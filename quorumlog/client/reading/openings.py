"""Async reads from the end that nobody waits for. An append must not overtake one, or the read would miss it."""

from collections.abc import Hashable

import anyio
from msgspec import Struct

from quorumlog.client.routing.scheduler import Scheduler

from .prefetch import Prefetch


class Circle(Struct, frozen=True):
    """Clients wait for each other's reads if they share an event loop and one of their `servers`."""

    loop: object
    servers: frozenset[Hashable]

    @classmethod
    def here(cls, servers: frozenset[Hashable]) -> "Circle":
        return cls(anyio.lowlevel.current_token().native_token, servers)


OPENING: dict[Prefetch, Circle] = {}  # nearly always empty, which appends check first


def note_opening(prefetch: Prefetch, circle: Circle) -> None:
    selection = prefetch.selection
    if selection.follow and (selection.start == "latest" or selection.last is not None):
        OPENING[prefetch] = circle
        prefetch.opened(lambda _: forget_opening(prefetch))


def forget_opening(prefetch: Prefetch) -> None:
    OPENING.pop(prefetch, None)


async def wait_for_openings(scheduler: Scheduler, circle: Circle, topic: str) -> None:
    for prefetch, its in OPENING.copy().items():
        if prefetch.selection.topic == topic and its.loop is circle.loop and its.servers & circle.servers:
            await scheduler.wait_for(prefetch.opened)
