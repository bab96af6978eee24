"""Listing the sources that a topic's partitions remember, and forgetting them."""

from collections.abc import Sequence

from quorumlog.client.routing.exchange import ask, ask_all, locate
from quorumlog.client.routing.routes import ClientRouter
from quorumlog.protocol.cluster import Source
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.replies import Forgotten, Summary
from quorumlog.protocol.requests import ForgetSources, ListSources, Locate
from quorumlog.protocol.restoring import MAX_STEP_SOURCES

from .arguments import optional_number, source_name, topic_name

_AT_ONCE = 32  # partitions that are asked together, and share one timeout


async def list_sources(router: ClientRouter, topic: str, partition: int | None) -> list[Source]:
    sources = []
    for some in await _partitions(router, topic, partition):
        pages = await ask_all(router, [ListSources(each) for each in some], router.scheduler.new_deadline())
        for each, page in zip(some, pages, strict=True):
            assert isinstance(page, Summary)
            sources += [
                Source(name, each.number, last) for name, last in (await _all_pages(router, each, page)).items()
            ]
    return sorted(sources, key=lambda source: (source.name, source.partition))


async def forget_sources(router: ClientRouter, topic: str, names: Sequence[str], partition: int | None) -> list[str]:
    names, forgotten = list(map(source_name, names)), set[str]()
    for some in await _partitions(router, topic, partition):
        for first in range(0, len(names), MAX_STEP_SOURCES):
            requests = [ForgetSources(each, names[first : first + MAX_STEP_SOURCES]) for each in some]
            for reply in await ask_all(router, requests, router.scheduler.new_deadline()):
                assert isinstance(reply, Forgotten)
                forgotten.update(reply.names)
    return sorted(forgotten)


async def _partitions(router: ClientRouter, topic: str, partition: int | None) -> list[list[PartitionId]]:
    partition = optional_number("partition", partition)
    route = await locate(router, Locate(topic_name(topic), fresh=True), router.scheduler.new_deadline())
    ids = [route.partition_id(n) for n in (range(route.topic.partitions) if partition is None else [partition])]
    return [ids[first : first + _AT_ONCE] for first in range(0, len(ids), _AT_ONCE)]


async def _all_pages(router: ClientRouter, partition: PartitionId, first: Summary) -> dict[str, int]:
    """All of a partition's sources. Forgetting one shifts the pages, so the listing then starts again."""
    sources, page, deadline = dict(first.sources), first, router.scheduler.new_deadline()
    while len(sources) < page.source_count:
        page = await ask(router, ListSources(partition, len(sources)), Summary, deadline)
        if (page.forgettings, page.history) != (first.forgettings, first.history):
            first = page = await ask(router, ListSources(partition), Summary, deadline)
            sources = {}
        sources |= page.sources
    return sources
