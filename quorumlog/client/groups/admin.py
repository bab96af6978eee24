"""Looking at groups from outside, moving their positions, and deleting them."""

from difflib import get_close_matches
from heapq import nlargest
from itertools import groupby
from operator import eq

from msgspec import Struct

from quorumlog.client.arguments import group_name
from quorumlog.client.routing.exchange import ask, ask_all
from quorumlog.client.routing.routes import ClientRouter
from quorumlog.protocol.cluster import Group, GroupPartition, GroupReset, GroupStatus, Topic
from quorumlog.protocol.errors import GroupNotFound, TopicNotFound
from quorumlog.protocol.groups import GroupView, Phase, SavedPosition
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.kafka_shares import KAFKA_CONSUMER, assigned_partitions
from quorumlog.protocol.replies import Done, Groups, Span, Topics
from quorumlog.protocol.requests import CommitPositions, DeleteGroup, DescribeGroup, ListGroups, ListTopics, Positions

_COMPARED = 200
_STATES = {Phase.EMPTY: "empty", Phase.JOINING: "rebalancing", Phase.SYNCING: "rebalancing", Phase.STABLE: "stable"}


class PartitionProgress(Struct, frozen=True):
    """`position` is the next that the group is to handle, if it has saved one."""

    topic: str
    topic_id: str
    partition: int
    position: int | None
    member: str | None


class GroupProgress(Group, frozen=True):
    members: list[str]
    partitions: list[PartitionProgress]


async def list_groups(router: ClientRouter) -> list[Group]:
    reply = await ask(router, ListGroups(), Groups, router.scheduler.new_deadline())
    return [Group(view.name, _STATES[view.phase]) for view in reply.groups]


async def group_positions(router: ClientRouter, name: str, deadline: float) -> GroupProgress:
    """This asks no partition, so one that is down does not hold it up."""
    view = await _find(router, name, deadline)
    saved = {it.partition: it.position for it in view.positions}
    topics = (await ask(router, ListTopics(), Topics, deadline)).topics
    holders = _holders(view, topics)
    in_use = {partition.topic_id for partition in (*saved, *holders)}
    partitions = [
        PartitionProgress(topic.name, topic.id, each.number, saved.get(each), holders.get(each))
        for topic in topics
        if topic.id in in_use
        for each in (PartitionId(topic.id, number) for number in range(topic.partitions))
    ]
    return GroupProgress(view.name, _STATES[view.phase], [member.id for member in view.members], partitions)


async def describe_group(router: ClientRouter, name: str) -> GroupStatus:
    deadline = router.scheduler.new_deadline()
    group = await group_positions(router, name, deadline)  # before the ends, so that no position is seen past its end
    partitions = []
    for topic_id, of_topic in groupby(group.partitions, lambda it: it.topic_id):
        places = list(of_topic)
        try:
            spans = await ask_all(router, [Positions(PartitionId(topic_id, it.partition)) for it in places], deadline)
        except TopicNotFound:  # it has just been deleted, and the group's positions with it
            continue
        for it, span in zip(places, spans, strict=True):
            assert isinstance(span, Span)
            lag = max(0, span.end - max(span.start, it.position or 0))
            missed = 0 if it.position is None else max(0, span.start - it.position)
            place = it.topic, it.partition, it.position
            partitions.append(GroupPartition(*place, span.start, span.end, lag, it.member, missed))
    lag, missed = sum(it.lag for it in partitions), sum(it.missed for it in partitions)
    return GroupStatus(group.name, group.state, group.members, lag, partitions, missed)


async def save_positions(
    router: ClientRouter, name: str, positions: list[SavedPosition], deadline: float
) -> GroupReset:
    created = not (await ask(router, DescribeGroup(name), Groups, deadline)).groups
    similar = await _similar(router, name, deadline) if created else []
    await ask(router, CommitPositions(name, "", 0, positions, rewind=True), Done, deadline)
    return GroupReset(created, similar)


async def delete_group(router: ClientRouter, name: str) -> None:
    deadline = router.scheduler.new_deadline()
    await _find(router, name, deadline)
    await ask(router, DeleteGroup(name), Done, deadline)


def _holders(view: GroupView, topics: list[Topic]) -> dict[PartitionId, str]:
    shares = [(it.id, it.share) for it in view.members if it.share]
    if view.kind != KAFKA_CONSUMER:
        return {partition: member for member, share in shares for partition in share.partitions or ()}
    ids = {topic.name: topic.id for topic in topics}
    held = ((member, *place) for member, share in shares for place in assigned_partitions(share.data))
    return {PartitionId(ids[name], number): member for member, name, number in held if name in ids}


async def _find(router: ClientRouter, name: str, deadline: float) -> GroupView:
    for view in (await ask(router, DescribeGroup(group_name(name)), Groups, deadline)).groups:
        return view
    hint = "".join(f" (did you mean {other}?)" for other in (await _similar(router, name, deadline))[:1])
    raise GroupNotFound(f"there is no group {name}{hint}: `quorumlog group list` shows those that exist")


async def _similar(router: ClientRouter, name: str, deadline: float) -> list[str]:
    """The groups whose names are most like this one, the likest first. Case does not count."""
    names = [view.name for view in (await ask(router, ListGroups(), Groups, deadline)).groups]
    folded = name.casefold()
    # Comparing two names is slow, and a cluster may have very many.
    candidates = nlargest(_COMPARED, names, lambda other: _shared_ends(folded, other.casefold()))
    close = get_close_matches(folded, {other.casefold() for other in candidates}, cutoff=0.7)
    return [other for match in close for other in candidates if other.casefold() == match]


def _shared_ends(one: str, other: str) -> int:
    """How many characters agree, counted from the front and from the back."""
    return sum(map(eq, one, other)) + sum(map(eq, reversed(one), reversed(other)))
