"""The routes that show, reset and delete consumer groups."""

from typing import Annotated
from urllib.parse import quote

from msgspec import Meta, Struct
from starlette.responses import Response

from quorumlog.client.groups.admin import GroupProgress
from quorumlog.client.internal import group_progress
from quorumlog.protocol.cluster import Group, GroupStatus
from quorumlog.protocol.limits import MAX_GROUP_CHARACTERS

from .operation import HttpService, Input, NoParameters, Operation, TopicName, Whole
from .places import PlaceText, parse_place


class InGroup(Input):
    group: Annotated[str, Meta(min_length=1, max_length=MAX_GROUP_CHARACTERS, examples=["billing"])]


class ResetBody(Input):
    """Without `partition`, every partition of the topic is moved."""

    topic: TopicName
    to: Whole | PlaceText
    partition: Whole | None = None


class GroupList(Struct):
    groups: list[Group]


async def list_groups(service: HttpService, _: NoParameters) -> GroupList:
    """List the groups."""
    return GroupList(await service.client.groups())


async def describe_group(service: HttpService, at: InGroup) -> GroupStatus:
    """Show a group's members, positions and lag."""
    return await service.client.describe_group(at.group)


async def show_positions(service: HttpService, at: InGroup) -> GroupProgress:
    """Show a group's members and positions, even while its partitions have no leader."""
    return await group_progress(service.client, at.group)


async def reset_group(service: HttpService, at: InGroup, body: ResetBody) -> Response:
    """Set where a group without members goes on from, making it if need be."""
    to = body.to if isinstance(body.to, int) else parse_place(body.to, "to")
    reset = await service.client.reset_group(at.group, body.topic, to=to, partition=body.partition)
    headers = {"quorumlog-group-created": "true"} if reset.created else {}
    if reset.similar:
        headers["quorumlog-similar-groups"] = ", ".join(quote(name, safe="") for name in reset.similar)
    return Response(status_code=204, headers=headers)


async def delete_group(service: HttpService, at: InGroup) -> None:
    """Forget a group without members, and its positions."""
    await service.client.delete_group(at.group)


OPERATIONS = [
    Operation("GET", "/v1/groups", list_groups, result=GroupList),
    Operation("GET", "/v1/groups/{group}", describe_group, InGroup, result=GroupStatus),
    Operation("GET", "/v1/groups/{group}/positions", show_positions, InGroup, result=GroupProgress),
    Operation("DELETE", "/v1/groups/{group}", delete_group, InGroup, status=204),
    Operation("POST", "/v1/groups/{group}/reset", reset_group, InGroup, ResetBody, status=204),
]
