"""A group's offsets, which are its positions: committing them, and fetching them."""

from quorumlog.protocol.cluster import Topic
from quorumlog.protocol.groups import MAX_NOTE_CHARACTERS, SavedPosition
from quorumlog.protocol.replies import Done, Groups, Span, Topics
from quorumlog.protocol.requests import CommitPositions, DescribeGroup, ListTopics, Positions

from .errors import KafkaError, KafkaRefusal
from .membership import group_name
from .offsets import EARLIEST, LATEST
from .session import KafkaSession, partition_of
from .wire import Message, Response

_NO_OFFSET = -1
_RETRIABLE = KafkaError.COORDINATOR_NOT_AVAILABLE, KafkaError.NOT_LEADER_OR_FOLLOWER, KafkaError.REQUEST_TIMED_OUT


async def offset_commit(session: KafkaSession, request: Message, version: int) -> Response:
    topics: list[Response] = []
    accepted: list[tuple[SavedPosition, Response]] = []
    for wanted in request.topics:
        # Look the topic up afresh. Positions are saved by topic id, and a deleted topic's id would not be refused.
        session.forget_topic(wanted.name)
        topic = await session.topic(wanted.name, [it.partition_index for it in wanted.partitions])
        outcomes: list[Response] = []
        topics.append({"name": wanted.name, "partitions": outcomes})
        for part in wanted.partitions:
            outcomes.append(outcome := {"partition_index": part.partition_index})
            try:
                accepted.append((await _position(session, topic, part), outcome))
            except KafkaRefusal as refusal:
                outcome["error_code"] = (
                    KafkaError.COORDINATOR_NOT_AVAILABLE if refusal.code in _RETRIABLE else refusal.code
                )
    if accepted:
        code = await _commit(session, request, [position for position, _ in accepted])
        for _, outcome in accepted:
            outcome["error_code"] = code
    return {"topics": topics}


async def offset_fetch(session: KafkaSession, request: Message, version: int) -> Response:
    """An error is repeated on each partition. Some clients look only there, and would take it for "no offset"."""
    wanted: dict[str, dict[int, None]] = {}
    for it in request.topics or ():
        wanted.setdefault(it.name, {}).update(dict.fromkeys(it.partition_indexes))
    try:
        by_id = await _saved_positions(session, request.group_id)
        topics, errors = await _topics(session, None if request.topics is None else list(wanted))
    except KafkaRefusal as refusal:
        # Every client asks again after this code. Some give up after the one for a coordinator that is not available.
        code = KafkaError.COORDINATOR_LOAD_IN_PROGRESS if refusal.code in _RETRIABLE else refusal.code
        if request.topics is None:  # aiokafka sees no failure unless some partition carries it
            wanted = {"": {0: None}}
        saved, errors = {}, dict.fromkeys(wanted, code)
    else:
        code, saved = KafkaError.NONE, {it.name: dict(sorted(by_id[it.id].items())) for it in topics if it.id in by_id}

    def describe(name: str, number: int) -> Response:
        found, error = saved.get(name, {}).get(number), errors.get(name, KafkaError.NONE)
        offset, note = (found.position, found.note) if found else (_NO_OFFSET, "")
        return {"partition_index": number, "committed_offset": offset, "metadata": note, "error_code": error}

    listed = wanted or saved
    described = [{"name": name, "partitions": [describe(name, n) for n in listed[name]]} for name in listed]
    return {"error_code": code, "topics": described}


async def _position(session: KafkaSession, topic: Topic | KafkaRefusal, part: Message) -> SavedPosition:
    partition, note = partition_of(topic, part.partition_index), part.committed_metadata or ""
    if len(note) > MAX_NOTE_CHARACTERS:
        raise KafkaRefusal(KafkaError.OFFSET_METADATA_TOO_LARGE)
    position = part.committed_offset
    if position in (EARLIEST, LATEST):  # which is how kafkajs resets a group
        span = await session.ask(Positions(partition), Span)
        position = span.start if position == EARLIEST else span.end
    elif position < 0:
        raise KafkaRefusal(KafkaError.OFFSET_OUT_OF_RANGE)
    return SavedPosition(partition, position, note)


async def _commit(session: KafkaSession, request: Message, positions: list[SavedPosition]) -> KafkaError:
    member, generation = request.member_id, request.generation_id_or_member_epoch
    try:
        if not member and generation >= 0:
            raise KafkaRefusal(KafkaError.UNKNOWN_MEMBER_ID)
        await session.ask(CommitPositions(group_name(request.group_id), member, generation, positions, True), Done)
    except KafkaRefusal as refusal:
        return KafkaError.UNKNOWN_MEMBER_ID if refusal.code is KafkaError.NON_EMPTY_GROUP else refusal.code
    return KafkaError.NONE


async def _saved_positions(session: KafkaSession, group: str) -> dict[str, dict[int, SavedPosition]]:
    """By topic id and partition."""
    views = (await session.ask(DescribeGroup(group_name(group)), Groups)).groups
    by_id: dict[str, dict[int, SavedPosition]] = {}
    for saved in views[0].positions if views else ():
        by_id.setdefault(saved.partition.topic_id, {})[saved.partition.number] = saved
    return by_id


async def _topics(session: KafkaSession, names: list[str] | None) -> tuple[list[Topic], dict[str, KafkaError]]:
    """The topics that exist, and an error for each name that the token may not see. None asks for all topics.

    This asks the catalog's quorum. A stale answer could give the id of a deleted topic of the same name, under which
    the group has no offsets.
    """
    if names is None:
        return (await session.ask(ListTopics(), Topics)).topics, {}
    topics: list[Topic] = []
    errors: dict[str, KafkaError] = {}
    for name in names:
        try:
            topics.append((await session.locate(name, fresh=True)).topic)
        except KafkaRefusal as refusal:
            if refusal.code is KafkaError.TOPIC_AUTHORIZATION_FAILED:
                errors[name] = refusal.code
            elif refusal.code not in (KafkaError.UNKNOWN_TOPIC_OR_PARTITION, KafkaError.INVALID_TOPIC_EXCEPTION):
                raise
    return topics, errors
