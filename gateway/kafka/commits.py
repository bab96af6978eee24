"""A group's offsets, which are its positions: committing them, and fetching them."""

from ...protocol.cluster import Topic
from ...protocol.groups import MAX_NOTE_CHARACTERS, SavedPosition
from ...protocol.replies import Done, Groups, Topics
from ...protocol.requests import CommitPositions, DescribeGroup, ListTopics
from .errors import Error, Refusal
from .membership import group_name
from .session import Session, partition_of
from .wire import Message, Response

_TOP_LEVEL_ERROR_VERSION = 2


async def offset_commit(session: Session, request: Message, version: int) -> Response:
    topics: list[Response] = []
    accepted: list[tuple[SavedPosition, Response]] = []
    for wanted in request.topics:
        topic = await _current_topic(session, wanted.name, [it.partition_index for it in wanted.partitions])
        outcomes: list[Response] = []
        topics.append({"name": wanted.name, "partitions": outcomes})
        for part in wanted.partitions:
            outcomes.append(outcome := {"partition_index": part.partition_index})
            try:
                accepted.append((_position(topic, part), outcome))
            except Refusal as refusal:
                outcome["error_code"] = refusal.code
    if accepted:
        code = await _commit(session, request, [position for position, _ in accepted])
        for _, outcome in accepted:
            outcome["error_code"] = code
    return {"topics": topics}


async def offset_fetch(session: Session, request: Message, version: int) -> Response:
    wanted: dict[str, dict[int, None]] = {}
    for it in request.topics or ():
        wanted.setdefault(it.name, {}).update(dict.fromkeys(it.partition_indexes))
    try:
        saved = await _saved_positions(session, request.group_id, None if request.topics is None else wanted)
    except Refusal as refusal:
        if version >= _TOP_LEVEL_ERROR_VERSION:
            return {"error_code": refusal.code, "topics": []}
        saved, code = {}, refusal.code
    else:
        code = Error.NONE

    def describe(name: str, number: int) -> Response:
        found = saved.get(name, {}).get(number)
        offset, note = (found.position, found.note) if found else (-1, "")
        return {"partition_index": number, "committed_offset": offset, "metadata": note, "error_code": code}

    listed = saved if request.topics is None else wanted
    return {"topics": [{"name": name, "partitions": [describe(name, n) for n in listed[name]]} for name in listed]}


async def _current_topic(session: Session, name: str, numbers: list[int]) -> Topic | Refusal:
    """A position goes by its topic's id, and nothing would refuse that of one deleted since it was looked up."""
    session.doubt(name)
    topic = await session.topic(name, numbers)
    if isinstance(topic, Refusal) and topic.code is Error.NOT_LEADER_OR_FOLLOWER:
        return Refusal(Error.COORDINATOR_NOT_AVAILABLE)
    return topic


def _position(topic: Topic | Refusal, part: Message) -> SavedPosition:
    partition, note = partition_of(topic, part.partition_index), part.committed_metadata or ""
    if len(note) > MAX_NOTE_CHARACTERS:
        raise Refusal(Error.OFFSET_METADATA_TOO_LARGE)
    if part.committed_offset < 0:
        raise Refusal(Error.OFFSET_OUT_OF_RANGE)
    return SavedPosition(partition, part.committed_offset, note)


async def _commit(session: Session, request: Message, positions: list[SavedPosition]) -> Error:
    member, generation = request.member_id, request.generation_id_or_member_epoch
    try:
        if not member and generation >= 0:
            raise Refusal(Error.UNKNOWN_MEMBER_ID)
        await session.ask(CommitPositions(group_name(request.group_id), member, generation, positions, True), Done)
    except Refusal as refusal:
        return Error.UNKNOWN_MEMBER_ID if refusal.code is Error.NON_EMPTY_GROUP else refusal.code
    return Error.NONE


async def _saved_positions(
    session: Session, group: str, names: dict[str, dict[int, None]] | None
) -> dict[str, dict[int, SavedPosition]]:
    """By topic and partition. A topic that cannot be looked up is an error: "no commit" would reset a consumer."""
    views = (await session.ask(DescribeGroup(group_name(group)), Groups)).groups
    by_id: dict[str, dict[int, SavedPosition]] = {}
    for saved in views[0].positions if views else ():
        by_id.setdefault(saved.partition.topic_id, {})[saved.partition.number] = saved
    topics = await _topics(session, names) if by_id else []
    return {topic.name: dict(sorted(by_id[topic.id].items())) for topic in topics if topic.id in by_id}


async def _topics(session: Session, names: dict[str, dict[int, None]] | None) -> list[Topic]:
    if names is None:
        try:
            return (await session.ask(ListTopics(), Topics)).topics
        except Refusal:
            raise Refusal(Error.COORDINATOR_NOT_AVAILABLE) from None
    topics = [await _current_topic(session, name, []) for name in names]
    for topic in topics:
        if isinstance(topic, Refusal) and topic.code is not Error.UNKNOWN_TOPIC_OR_PARTITION:
            raise topic
    return [topic for topic in topics if isinstance(topic, Topic)]
