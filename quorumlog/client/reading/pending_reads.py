"""Keeps an async append from overtaking an earlier `read` that follows from the end.

`AsyncClient.read` returns before it has asked where the end is. An append that reached the broker first would be before
that end, and the read would miss it. So appends to the topic wait for such pending reads.
"""

from collections.abc import Hashable

import anyio
from msgspec import Struct

from quorumlog.client.routing.scheduler import Scheduler

from .prefetch import Prefetch


class OrderingScope(Struct, frozen=True):
    """Clients wait for each other's pending reads if they share an event loop and one of their `servers`."""

    loop: object
    servers: frozenset[Hashable]

    @classmethod
    def here(cls, servers: frozenset[Hashable]) -> "OrderingScope":
        return cls(anyio.lowlevel.current_token().native_token, servers)


PENDING_READS: dict[Prefetch, OrderingScope] = {}  # nearly always empty, which appends check first


def track_pending_read(prefetch: Prefetch, scope: OrderingScope) -> None:
    selection = prefetch.selection
    if selection.follow and (selection.start == "latest" or selection.last is not None):
        PENDING_READS[prefetch] = scope
        prefetch.opened(lambda _: untrack_pending_read(prefetch))


def untrack_pending_read(prefetch: Prefetch) -> None:
    PENDING_READS.pop(prefetch, None)


async def wait_for_pending_reads(scheduler: Scheduler, scope: OrderingScope, topic: str) -> None:
    for prefetch, its in PENDING_READS.copy().items():
        if prefetch.selection.topic == topic and its.loop is scope.loop and its.servers & scope.servers:
            await scheduler.wait_for(prefetch.opened)
