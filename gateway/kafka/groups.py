"""Listing, describing and deleting groups."""

from functools import partial

from quorumlog.client.groups.assignment import KIND as NATIVE_KIND
from quorumlog.protocol.groups import GroupView, Phase
from quorumlog.protocol.kafka_shares import KAFKA_CONSUMER
from quorumlog.protocol.replies import Done, Groups, Layout
from quorumlog.protocol.requests import DeleteGroup, DescribeGroup, GetLayout, ListGroups

from .errors import KafkaError, KafkaRefusal
from .membership import group_name
from .metadata import listeners_of
from .session import KafkaSession, for_each
from .wire import Message, Response

_STATES = {
    Phase.EMPTY: "Empty",
    Phase.JOINING: "PreparingRebalance",
    Phase.SYNCING: "CompletingRebalance",
    Phase.STABLE: "Stable",
}


async def list_groups(session: KafkaSession, request: Message, version: int) -> Response:
    """A client asks every broker and merges their lists, so only the first broker in Metadata lists the groups.

    The other brokers still ask the coordinator, so that none of them answers with an empty list during an outage.
    """
    try:
        views = (await session.ask(ListGroups(), Groups)).groups
        if min(listeners_of(session.service, await session.ask(GetLayout([]), Layout))) != session.service.broker:
            return {"groups": []}
    except KafkaRefusal as refusal:
        return {"error_code": refusal.code, "groups": []}
    return {"groups": [{"group_id": view.name, "protocol_type": _kind(view)} for view in views]}


async def describe_groups(session: KafkaSession, request: Message, version: int) -> Response:
    return {"groups": await for_each(dict.fromkeys(request.groups), partial(_describe, session))}


async def delete_groups(session: KafkaSession, request: Message, version: int) -> Response:
    return {"results": await for_each(dict.fromkeys(request.groups_names), partial(_delete, session))}


async def _describe(session: KafkaSession, name: str) -> Response:
    try:
        view = await _find(session, name)
    except KafkaRefusal as refusal:
        return {"group_id": name, "error_code": refusal.code, "members": []}
    if view is None:
        return {"group_id": name, "group_state": "Dead", "members": []}
    readable = view.kind != NATIVE_KIND
    members = [
        {
            "member_id": it.id,
            "client_id": it.client,
            "member_metadata": it.data if readable else b"",
            "member_assignment": it.share.data if readable and it.share else b"",
        }
        for it in view.members
    ]
    return {
        "group_id": name,
        "group_state": _STATES[view.phase],
        "protocol_type": _kind(view),
        "protocol_data": view.protocol if view.phase is Phase.STABLE else "",
        "members": members,
    }


async def _delete(session: KafkaSession, name: str) -> Response:
    try:
        if await _find(session, name) is None:
            raise KafkaRefusal(KafkaError.GROUP_ID_NOT_FOUND)
        await session.ask(DeleteGroup(name), Done)
    except KafkaRefusal as refusal:
        return {"group_id": name, "error_code": refusal.code}
    return {"group_id": name}


async def _find(session: KafkaSession, name: str) -> GroupView | None:
    return next(iter((await session.ask(DescribeGroup(group_name(name)), Groups)).groups), None)


def _kind(view: GroupView) -> str:
    """Show a native group as a Kafka consumer group. Kafka's tools hide other kinds, and positions mean the same."""
    return KAFKA_CONSUMER if view.kind == NATIVE_KIND else view.kind
