"""The routes that read one partition: a page, a page that is waited for, or a stream of events."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from quorumlog.client.internal import open_reader, send_request
from quorumlog.client.readers import AsyncReader
from quorumlog.client.reading.selection import check_topic, select, suits_new_topic
from quorumlog.client.routing.routes import Route
from quorumlog.protocol.checkpoint import Checkpoint, checkpoint_after
from quorumlog.protocol.errors import Rejected
from quorumlog.protocol.json_records import Base64, JsonRecord, bytes_of, json_record
from quorumlog.protocol.limits import MIB
from quorumlog.protocol.partitioner import partition_for_key
from quorumlog.protocol.places import Place
from quorumlog.protocol.records import Record
from quorumlog.protocol.replies import Span
from quorumlog.protocol.requests import Locate

from .errors import ErrorCode, HttpRefusal, json_response
from .events import EventStream, wants_events
from .memory import PoolPermit
from .operation import HttpService, InTopic, Operation, Positive, Whole, bad_request
from .places import PlaceText, parse_place

DEFAULT_PAGE_RECORDS = 1000
MAX_PAGE_BYTES = 4 * MIB  # of JSON; a page may pass it by one record
MAX_WAIT_S = 300

_Limit = Annotated[Positive, Meta(description=f"The most records: {DEFAULT_PAGE_RECORDS} for a page unless given.")]
_Wait = Annotated[float, Meta(ge=0, le=MAX_WAIT_S, description="Seconds to wait if there is no record yet.")]
_Key = Annotated[str, Meta(description="Only this key's records, from a topic with index_keys.")]


class Reading(InTopic, kw_only=True):
    start: PlaceText = msgspec.field(name="from", default="earliest")
    limit: _Limit | UnsetType = UNSET
    wait_s: _Wait = msgspec.field(name="wait", default=0)
    key: _Key | UnsetType = UNSET
    key_base64: Base64 = UNSET


class ReadingPartition(Reading, kw_only=True):
    partition: Whole


class Page(Struct):
    """Pass `checkpoint` as `from` to go on. Only a page without records says that the end is reached."""

    records: list[JsonRecord]
    next: Annotated[int, Meta(description="The checkpoint's position.")]
    checkpoint: str


async def read_partition(service: HttpService, query: ReadingPartition, request: Request) -> Response:
    """Read a partition."""
    return await _read(service, query, query.partition, request)


async def read_topic(service: HttpService, query: Reading, request: Request) -> Response:
    """Read one key from its own partition, or a topic that has only one."""
    return await _read(service, query, None, request)


async def _read(service: HttpService, query: Reading, named_partition: int | None, request: Request) -> Response:
    streams = wants_events(request)
    place = parse_place(query.start, "from")
    if streams and (last_id := request.headers.get("last-event-id")):
        place = _place_after(last_id)
    try:
        key = bytes_of("key", query.key, query.key_base64)
    except ValueError as error:
        raise bad_request(str(error)) from None

    # A reader's first request looks like its later ones, so no read may create a deleted topic again.
    create = (streams or query.wait_s > 0) and suits_new_topic(place) and "last-event-id" not in request.headers
    route = Route((await service.locate(Locate(query.topic, create=create, unless_deleted=True))).topic, 0)
    if isinstance(place, Checkpoint) and place.topic_id != route.topic.id:  # this broker may only be behind
        route = Route((await service.locate(Locate(query.topic, fresh=True))).topic, 0)
    if isinstance(place, Checkpoint):
        check_topic(place, route.topic)
    partition = _partition_of(route, named_partition, key)
    checkpoint = await _checkpoint_at(service, route, partition, place)
    start: Place = "earliest" if place == "earliest" else checkpoint  # "earliest" survives a trim in between

    def reader(limit: int | None, follow: bool) -> AsyncReader:
        selection = select(query.topic, partition, start, key, limit=limit, follow=follow)
        return open_reader(service.client, replace(selection, create=False), PoolPermit(service.memory.answers))

    if streams:
        # These places move, so send an id at once. Otherwise a client that reconnects early would miss records.
        first_id = checkpoint if place == "latest" or isinstance(place, datetime) else None
        return EventStream(service, await reader(query.limit or None, True).__aenter__(), first_id)
    page = await _page(service, reader, checkpoint, query.limit or DEFAULT_PAGE_RECORDS, query.wait_s)
    page.headers["quorumlog-topic-id"] = route.topic.id
    return page


def _place_after(event_id: str) -> Place:
    """Where to resume after a Last-Event-ID. A bare position is accepted, though its topic cannot be checked."""
    if re.fullmatch(r"-1|[0-9]{1,18}", event_id):
        return int(event_id) + 1
    try:
        return Checkpoint(event_id)
    except ValueError:
        raise bad_request(f"Last-Event-ID must be the id of an event of this stream, not {event_id!r:.100}") from None


def _partition_of(route: Route, named: int | None, key: bytes | None) -> int:
    topic = route.topic
    if named is None:
        if key is None and topic.partitions > 1:
            cure = f"give a key, or read /v1/topics/{topic.name}/partitions/0/records and the others"
            raise bad_request(f"topic {topic.name} has {topic.partitions} partitions: {cure}")
        return partition_for_key(key or b"", topic.partitions)
    try:
        route.checked(named)
    except Rejected as error:
        raise HttpRefusal(ErrorCode.PARTITION_NOT_FOUND, str(error)) from None
    # On any other partition, the key would wrongly seem to have no records.
    if key is not None and topic.index_keys and (own := partition_for_key(key, topic.partitions)) != named:
        raise bad_request(f"that key is on partition {own}: read it there, or from /v1/topics/{topic.name}/records")
    return named


async def _checkpoint_at(service: HttpService, route: Route, partition: int, place: Place) -> Checkpoint:
    """Resolve the place to a checkpoint. A page without records must return one, and a reader does not give it."""
    selection = select(route.topic.name, partition, place)
    span = await send_request(service.client, selection.positions_request(route.partition_id(partition)))
    assert isinstance(span, Span)
    return selection.checkpoint(route, {partition: span})


async def _page(
    service: HttpService, reader: Callable[[int, bool], AsyncReader], checkpoint: Checkpoint, limit: int, wait_s: float
) -> Response:
    encoded: list[Raw] = []
    size_bytes = 0
    last: Record | None = None

    def add(record: Record) -> bool:
        """False once the page is full."""
        nonlocal last, size_bytes
        encoded.append(Raw(msgspec.json.encode(json_record(record))))
        last, size_bytes = record, size_bytes + len(encoded[-1])
        return size_bytes < MAX_PAGE_BYTES

    async with reader(limit, False) as present:
        async for records in present.batches():
            if not all(map(add, records)):
                break
    if not encoded and wait_s:
        with service.wait(wait_s):
            async with reader(limit, True) as coming:
                all(map(add, await anext(coming.batches())))
    checkpoint = checkpoint_after(last) if last else checkpoint
    [position] = checkpoint.positions.values()
    return json_response({"records": encoded, "next": position, "checkpoint": str(checkpoint)})


OPERATIONS = [
    Operation("GET", "/v1/topics/{topic}/records", read_topic, Reading, result=Page, streams=True),
    Operation(
        "GET",
        "/v1/topics/{topic}/partitions/{partition}/records",
        read_partition,
        ReadingPartition,
        result=Page,
        streams=True,
    ),
]
