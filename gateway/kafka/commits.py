"""A group's offsets, which are its positions: committing them, and fetching them."""

from ...protocol.cluster import Topic
from ...protocol.groups import MAX_NOTE_CHARACTERS, SavedPosition
from ...protocol.replies import Done, Groups, Span, Topics
from ...protocol.requests import CommitPositions, DescribeGroup, ListTopics, Positions
from .errors import Error, Refusal
from .membership import group_name
from .offsets import EARLIEST, LATEST
from .session import Session, partition_of
from .wire import Message, Response

_NO_OFFSET = -1
_PASSING = Error.COORDINATOR_NOT_AVAILABLE, Error.NOT_LEADER_OR_FOLLOWER, Error.REQUEST_TIMED_OUT


async def offset_commit(session: Session, request: Message, version: int) -> Response:
    topics: list[Response] = []
    accepted: list[tuple[SavedPosition, Response]] = []
    for wanted in request.topics:
        # A position goes by its topic's id, and nothing would refuse that of one deleted since it was looked up.
        session.doubt(wanted.name)
        topic = await session.topic(wanted.name, [it.partition_index for it in wanted.partitions])
        outcomes: list[Response] = []
        topics.append({"name": wanted.name, "partitions": outcomes})
        for part in wanted.partitions:
            outcomes.append(outcome := {"partition_index": part.partition_index})
            try:
                accepted.append((await _position(session, topic, part), outcome))
            except Refusal as refusal:
                outcome["error_code"] = Error.COORDINATOR_NOT_AVAILABLE if refusal.code in _PASSING else refusal.code
    if accepted:
        code = await _commit(session, request, [position for position, _ in accepted])
        for _, outcome in accepted:
            outcome["error_code"] = code
    return {"topics": topics}


async def offset_fetch(session: Session, request: Message, version: int) -> Response:
    """A failure is put on each partition too. Some clients look only there, and "no offset" resets a consumer."""
    wanted: dict[str, dict[int, None]] = {}
    for it in request.topics or ():
        wanted.setdefault(it.name, {}).update(dict.fromkeys(it.partition_indexes))
    try:
        by_id = await _saved_positions(session, request.group_id)
        topics, errors = await _topics(session, None if request.topics is None else list(wanted))
    except Refusal as refusal:
        # Every client asks again after this code. Some give up after the one for a coordinator that is not available.
        code = Error.COORDINATOR_LOAD_IN_PROGRESS if refusal.code in _PASSING else refusal.code
        if request.topics is None:  # aiokafka sees no failure unless some partition carries it
            wanted = {"": {0: None}}
        saved, errors = {}, dict.fromkeys(wanted, code)
    else:
        code, saved = Error.NONE, {it.name: dict(sorted(by_id[it.id].items())) for it in topics if it.id in by_id}

    def describe(name: str, number: int) -> Response:
        found, error = saved.get(name, {}).get(number), errors.get(name, Error.NONE)
        offset, note = (found.position, found.note) if found else (_NO_OFFSET, "")
        return {"partition_index": number, "committed_offset": offset, "metadata": note, "error_code": error}

    listed = wanted or saved
    described = [{"name": name, "partitions": [describe(name, n) for n in listed[name]]} for name in listed]
    return {"error_code": code, "topics": described}


async def _position(session: Session, topic: Topic | Refusal, part: Message) -> SavedPosition:
    partition, note = partition_of(topic, part.partition_index), part.committed_metadata or ""
    if len(note) > MAX_NOTE_CHARACTERS:
        raise Refusal(Error.OFFSET_METADATA_TOO_LARGE)
    position = part.committed_offset
    if position in (EARLIEST, LATEST):  # which is how kafkajs resets a group
        span = await session.ask(Positions(partition), Span)
        position = span.start if position == EARLIEST else span.end
    elif position < 0:
        raise Refusal(Error.OFFSET_OUT_OF_RANGE)
    return SavedPosition(partition, position, note)


async def _commit(session: Session, request: Message, positions: list[SavedPosition]) -> Error:
    member, generation = request.member_id, request.generation_id_or_member_epoch
    try:
        if not member and generation >= 0:
            raise Refusal(Error.UNKNOWN_MEMBER_ID)
        await session.ask(CommitPositions(group_name(request.group_id), member, generation, positions, True), Done)
    except Refusal as refusal:
        return Error.UNKNOWN_MEMBER_ID if refusal.code is Error.NON_EMPTY_GROUP else refusal.code
    return Error.NONE


async def _saved_positions(session: Session, group: str) -> dict[str, dict[int, SavedPosition]]:
    """By topic id and partition."""
    views = (await session.ask(DescribeGroup(group_name(group)), Groups)).groups
    by_id: dict[str, dict[int, SavedPosition]] = {}
    for saved in views[0].positions if views else ():
        by_id.setdefault(saved.partition.topic_id, {})[saved.partition.number] = saved
    return by_id


async def _topics(session: Session, names: list[str] | None) -> tuple[list[Topic], dict[str, Error]]:
    """Those that exist, and the names that the token may not see. None asks for all.

    The catalog's quorum is asked: under the id of a deleted topic of the same name, the group would have no offsets.
    """
    if names is None:
        return (await session.ask(ListTopics(), Topics)).topics, {}
    topics: list[Topic] = []
    errors: dict[str, Error] = {}
    for name in names:
        try:
            topics.append((await session.locate(name, fresh=True)).topic)
        except Refusal as refusal:
            if refusal.code is Error.TOPIC_AUTHORIZATION_FAILED:
                errors[name] = refusal.code
            elif refusal.code not in (Error.UNKNOWN_TOPIC_OR_PARTITION, Error.INVALID_TOPIC_EXCEPTION):
                raise
    return topics, errors
