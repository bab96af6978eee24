"""Looking at groups from outside, moving their positions, and deleting them."""

from ....protocol.cluster import Group, GroupPartition, GroupStatus, Topic
from ....protocol.errors import GroupNotFound, TopicNotFound
from ....protocol.groups import GroupView, Phase, SavedPosition
from ....protocol.ids import PartitionId
from ....protocol.kafka_shares import KAFKA_CONSUMER, assigned_partitions
from ....protocol.replies import Done, Groups, Span, Topics
from ....protocol.requests import CommitPositions, DeleteGroup, DescribeGroup, ListGroups, ListTopics, Positions
from ..arguments import group_name
from ..exchange import ask, ask_all
from ..routes import Router

_STATES = {Phase.EMPTY: "empty", Phase.JOINING: "rebalancing", Phase.SYNCING: "rebalancing", Phase.STABLE: "stable"}


async def list_groups(router: Router) -> list[Group]:
    reply = await ask(router, ListGroups(), Groups, router.scheduler.new_deadline())
    return [Group(view.name, _STATES[view.phase]) for view in reply.groups]


async def describe_group(router: Router, name: str) -> GroupStatus:
    deadline = router.scheduler.new_deadline()
    view = await _find(router, name, deadline)  # before the ends, so that no position is seen past its end
    saved = {it.partition: it.position for it in view.positions}
    topics = (await ask(router, ListTopics(), Topics, deadline)).topics
    holders = _holders(view, topics)
    in_use = {partition.topic_id for partition in (*saved, *holders)}
    partitions = []
    for topic in topics:
        if topic.id not in in_use:
            continue
        ids = [PartitionId(topic.id, number) for number in range(topic.partitions)]
        try:
            spans = await ask_all(router, [Positions(each) for each in ids], deadline)
        except TopicNotFound:  # it has just been deleted, and the group's positions with it
            continue
        for each, span in zip(ids, spans, strict=True):
            assert isinstance(span, Span)
            position = saved.get(each)
            lag = max(0, span.end - max(span.start, position or 0))
            partitions.append(
                GroupPartition(topic.name, each.number, position, span.start, span.end, lag, holders.get(each))
            )
    members = [member.id for member in view.members]
    return GroupStatus(view.name, _STATES[view.phase], members, sum(it.lag for it in partitions), partitions)


async def save_positions(router: Router, name: str, positions: list[SavedPosition], deadline: float) -> None:
    await ask(router, CommitPositions(name, "", 0, positions, rewind=True), Done, deadline)


async def delete_group(router: Router, name: str) -> None:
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


async def _find(router: Router, name: str, deadline: float) -> GroupView:
    for view in (await ask(router, DescribeGroup(group_name(name)), Groups, deadline)).groups:
        return view
    raise GroupNotFound(f"there is no group {name}: `quorumlog group list` shows those that exist")
