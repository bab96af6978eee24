"""ListOffsets: a partition's start, its end, or its first record from a time."""

import trio

from quorumlog.protocol.batch import Envelope, read_columns
from quorumlog.protocol.cluster import Topic
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.replies import Fetched, Span
from quorumlog.protocol.requests import Fetch, Positions

from .errors import KafkaError, KafkaRefusal
from .session import KafkaSession, for_each, partition_of
from .wire import Message, Response

LATEST, EARLIEST = -1, -2
_SEEKS_AT_ONCE = 4  # each reads a batch


async def list_offsets(session: KafkaSession, request: Message, version: int) -> Response:
    return {"topics": [await _of_topic(session, wanted) for wanted in request.topics]}


async def _of_topic(session: KafkaSession, wanted: Message) -> Response:
    topic = await session.topic(wanted.name, (it.partition_index for it in wanted.partitions))

    async def of_partition(part: Message) -> Response:
        try:
            found = await _find(session, topic, part.partition_index, part.timestamp)
        except KafkaRefusal as refusal:
            session.forget_topic(wanted.name)
            found = {"error_code": refusal.code}
        return {"partition_index": part.partition_index} | found

    seeks = any(it.timestamp >= 0 for it in wanted.partitions)
    partitions = await for_each(wanted.partitions, of_partition, *([_SEEKS_AT_ONCE] if seeks else []))
    return {"name": wanted.name, "partitions": partitions}


async def _find(session: KafkaSession, topic: Topic | KafkaRefusal, number: int, time_ms: int) -> Response:
    if time_ms < EARLIEST:
        raise KafkaRefusal(KafkaError.UNSUPPORTED_VERSION)
    partition = partition_of(topic, number)
    span = await session.ask(Positions(partition, time_ms=time_ms if time_ms >= 0 else None), Span)
    if span.found is None:
        return {"offset": span.end if time_ms == LATEST else span.start}
    if span.found >= span.end:
        return {}
    return {"offset": span.found, "timestamp": await _time_of(session, partition, span.found)}


async def _time_of(session: KafkaSession, partition: PartitionId, position: int) -> int:
    for batch in (await session.ask(Fetch(partition, position, 1, as_stored=True), Fetched)).batches:
        envelope = Envelope.of(batch)
        offset = position - envelope.first_position
        return (await trio.to_thread.run_sync(read_columns, envelope, batch)).part(offset, offset + 1).timestamps[0]
    raise KafkaRefusal(KafkaError.NOT_LEADER_OR_FOLLOWER, "retention has just taken the record")
