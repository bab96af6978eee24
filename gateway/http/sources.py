"""The routes that list and forget a topic's sources."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from quorumlog.protocol.cluster import Source
from quorumlog.protocol.restoring import SourceName

from .operation import HttpService, Input, InTopic, Operation, Whole


class Listing(InTopic):
    partition: Whole | UnsetType = UNSET


class Forgetting(Input):
    """Without `partition`, every partition of the topic forgets them."""

    names: Annotated[list[SourceName], Meta(min_length=1)]
    partition: Whole | None = None


class SourceList(Struct):
    sources: list[Source]


class ForgottenSources(Struct):
    """Those of the names that the topic had."""

    forgotten: list[str]


async def list_sources(service: HttpService, query: Listing) -> SourceList:
    """List a topic's sources, with the last sequence that each partition has from them."""
    partition = None if query.partition is UNSET else query.partition
    return SourceList(await service.client.sources(query.topic, partition=partition))


async def forget_sources(service: HttpService, at: InTopic, body: Forgetting) -> ForgottenSources:
    """Forget sources, so that their names start afresh and a resend is written again."""
    return ForgottenSources(await service.client.forget_sources(at.topic, *body.names, partition=body.partition))


OPERATIONS = [
    Operation("GET", "/v1/topics/{topic}/sources", list_sources, Listing, result=SourceList),
    Operation("POST", "/v1/topics/{topic}/sources/forget", forget_sources, InTopic, Forgetting, ForgottenSources),
]
