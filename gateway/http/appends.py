"""The route that appends. A request becomes one atomic batch for each partition that it touches."""

from collections.abc import Sequence
from typing import Annotated

import trio
from msgspec import UNSET, Meta, Struct
from starlette.responses import Response

from quorumlog.client.routing.routes import Route
from quorumlog.protocol.cluster import Topic
from quorumlog.protocol.columns import BATCH_OVERHEAD_BYTES, HEADER_OVERHEAD_BYTES, RECORD_OVERHEAD_BYTES, record_size
from quorumlog.protocol.errors import QuorumlogError, Rejected
from quorumlog.protocol.json_records import Base64, JsonHeader, Text, bytes_of
from quorumlog.protocol.limits import (
    MAX_BATCH_BYTES,
    MAX_BATCH_HEADERS,
    MAX_BATCH_RECORDS,
    MAX_RECORD_BYTES,
    MAX_SOURCE_CHARACTERS,
)
from quorumlog.protocol.partitioner import partition_for_key
from quorumlog.protocol.records import Ack, Event
from quorumlog.protocol.requests import Locate

from .errors import ErrorBody, ErrorCode, FailedBatch, HttpRefusal, RecordAck, error_of, json_response
from .operation import HttpService, Input, InTopic, Operation, Whole, bad_request


class NewRecord(Input, gc=False):
    """Give a key or a value as text or in base64, not both. `timestamp` is in milliseconds, and defaults to now."""

    value: Text = UNSET
    value_base64: Base64 = UNSET
    key: Text = UNSET
    key_base64: Base64 = UNSET
    headers: tuple[JsonHeader, ...] = ()
    timestamp: Whole | None = None
    partition: Whole | None = None

    def __post_init__(self) -> None:
        # Checked while decoding, or a body of millions of {} would take half a second and 400 MB to refuse.
        if self.value is UNSET and self.value_base64 is UNSET:
            raise ValueError("a record needs `value`, which may be null, or `value_base64`")


_NEEDS_VALUE = Meta(extra_json_schema={"anyOf": [{"required": ["value"]}, {"required": ["value_base64"]}]})
_BATCH_LENGTH = Meta(min_length=1, extra_json_schema={"maxItems": MAX_BATCH_RECORDS})  # max_length would give a 400


class NewRecords(Input):
    """`partition` is for the records that name none. A condition or a source needs all records on one partition."""

    records: Annotated[list[Annotated[NewRecord, _NEEDS_VALUE]], _BATCH_LENGTH]
    partition: Whole | None = None
    expected_position: Whole | None = None
    expected_version: Whole | None = None
    source: Annotated[str, Meta(min_length=1, max_length=MAX_SOURCE_CHARACTERS)] | None = None
    sequence: Whole | None = None

    def __post_init__(self) -> None:
        _check_count("records", len(self.records), MAX_BATCH_RECORDS)
        _check_count("headers", sum(len(record.headers) for record in self.records), MAX_BATCH_HEADERS)


def _check_count(things: str, count: int, limit: int) -> None:
    if count > limit:
        raise HttpRefusal(
            ErrorCode.TOO_LARGE, f"the request has {count:,} {things}, and the limit is {limit:,}: split it"
        )


class Acks(Struct):
    """One for each record, in the request's order."""

    acks: list[RecordAck]


class _DecodedRecord(Struct, gc=False):
    """One record of the request, decoded. `index` is its place in the request."""

    index: int
    event: Event
    key: bytes | None
    partition: int | None  # if the request names one


async def append(service: HttpService, at: InTopic, body: NewRecords) -> Acks | Response:
    """Append records. They are durable when the answer is 200."""
    if (body.source is None) != (body.sequence is None):
        raise bad_request("source and sequence go together: give both, or neither")
    rows = _rows_of(body)
    if len({(row.partition, row.key if row.partition is None else None) for row in rows} - {(None, None)}) <= 1:
        return Acks(_acks_of(await _write(service, at.topic, rows, body), len(rows)))
    batches = _split(rows, (await service.locate(Locate(at.topic, create=True))).topic)
    if len(batches) == 1:
        return Acks(_acks_of(await _write(service, at.topic, rows, body), len(rows)))
    if (body.expected_position, body.expected_version, body.source) != (None, None, None):
        raise Rejected("a condition or a source belongs to one partition, and these records span several: split them")
    return await _write_batches(service, at.topic, batches, body)


def _rows_of(body: NewRecords) -> list[_DecodedRecord]:
    """Decode the records, and hold the whole request to the limits of one batch.

    Otherwise a limit could fail one partition's batch after another partition's had been written.
    """
    rows, total_bytes = [], BATCH_OVERHEAD_BYTES
    for index, record in enumerate(body.records):
        try:
            key = bytes_of("key", record.key, record.key_base64)
            value = bytes_of("value", record.value, record.value_base64)
            headers = tuple((it.name, bytes_of("a header's value", it.value, it.value_base64)) for it in record.headers)
        except ValueError as error:
            raise bad_request(f"in record {index}, {error}") from None
        if (size_bytes := record_size(key, value, headers)) > MAX_RECORD_BYTES:
            problem = f"record {index} has {size_bytes:,} bytes, and the limit is 4 MiB"
            raise HttpRefusal(ErrorCode.TOO_LARGE, f"{problem}: split it, or store it elsewhere and append a reference")
        total_bytes += size_bytes + RECORD_OVERHEAD_BYTES + HEADER_OVERHEAD_BYTES * len(headers)
        partition = body.partition if record.partition is None else record.partition
        rows.append(_DecodedRecord(index, Event(value, key, headers, record.timestamp), key, partition))
    if total_bytes > MAX_BATCH_BYTES:
        problem = f"the records take {total_bytes:,} bytes, and the limit for a request is 8 MiB"
        raise HttpRefusal(ErrorCode.TOO_LARGE, f"{problem}: split it")
    return rows


def _split(rows: list[_DecodedRecord], topic: Topic) -> dict[int, list[_DecodedRecord]]:
    """Records with neither key nor partition go with the first that has one."""
    route = Route(topic, 0)
    by_key: dict[bytes, int] = {}

    def partition_of(row: _DecodedRecord) -> int | None:
        if row.partition is not None:
            return route.checked(row.partition, [] if row.key is None else [row.key])
        if row.key is not None and row.key not in by_key:
            by_key[row.key] = partition_for_key(row.key, topic.partitions)
        return None if row.key is None else by_key[row.key]

    numbers = list(map(partition_of, rows))
    first = next(number for number in numbers if number is not None)
    batches: dict[int, list[_DecodedRecord]] = {}
    for row, number in zip(rows, numbers, strict=True):
        batches.setdefault(first if number is None else number, []).append(row)
    return batches


async def _write(service: HttpService, topic: str, rows: Sequence[_DecodedRecord], body: NewRecords) -> Ack:
    # Keys are left to the client to place, since the topic may have been made anew with other partitions.
    return await service.client.append_batch(
        topic,
        [row.event for row in rows],
        partition=next((row.partition for row in rows if row.partition is not None), None),
        expected_position=body.expected_position,
        expected_version=body.expected_version,
        source=body.source,
        sequence=body.sequence,
    )


def _acks_of(ack: Ack, count: int) -> list[RecordAck]:
    if ack.position is None:
        return [RecordAck(ack.partition, None, ack.duplicate)] * count
    return [RecordAck(ack.partition, position) for position in range(ack.position, ack.position + count)]


async def _write_batches(
    service: HttpService, topic: str, batches: dict[int, list[_DecodedRecord]], body: NewRecords
) -> Acks | Response:
    """Write each partition's batch concurrently, and report which of them failed."""
    by_index: dict[int, RecordAck] = {}
    failed: list[FailedBatch] = []

    async def write(partition: int, rows: list[_DecodedRecord]) -> None:
        indexes = [row.index for row in rows]
        try:
            ack = await _write(service, topic, rows, body)
        except QuorumlogError as error:
            failed.append(FailedBatch(partition, indexes, error_of(error)))
            ack = Ack(partition, None, 0)
        by_index.update(zip(indexes, _acks_of(ack, len(rows)), strict=True))

    async with trio.open_nursery() as tasks:
        for partition, rows in batches.items():
            tasks.start_soon(write, partition, rows)
    acks = [by_index[index] for index in range(len(by_index))]
    if not failed:
        return Acks(acks)
    failed.sort(key=lambda batch: batch.partition)
    if len(failed) < len(batches):
        problem = f"{len(failed)} of the request's {len(batches)} partitions failed, and the others succeeded"
        error = error_of(HttpRefusal(ErrorCode.PARTLY_WRITTEN, f"{problem}: send again only what `failed` lists"))
    else:
        error = next((batch for batch in failed if batch.error.outcome == "unknown"), failed[0]).error
    return json_response(ErrorBody(error, acks, failed), error.code.status)


OPERATIONS = [Operation("POST", "/v1/topics/{topic}/records", append, InTopic, NewRecords, Acks)]
