"""Filters a reply down to what the caller's token may see. `rights` decides whether it may send the request at all."""

from contextlib import suppress

from msgspec.structs import replace

from quorumlog.config.grants import EVERYTHING, Right
from quorumlog.protocol.batch import Envelope, Kind, options_of
from quorumlog.protocol.errors import WITHHELD_VERSION, Rejected
from quorumlog.protocol.groups import GroupView, MemberView, SavedPosition
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.kafka_shares import KAFKA_CONSUMER, offer_within, share_within
from quorumlog.protocol.replies import Appended, Assigned, Groups, Joined, Layout, Reply, Status, Topics
from quorumlog.protocol.requests import Append, JoinGroup, Request

from .rights import Rights

_WITHHELD = "a token with monitor = true sees more"


def view_for(rights: Rights, request: Request, reply: Reply) -> Reply:
    grant = rights.grant
    if isinstance(request, Append):
        if isinstance(reply, Appended) and reply.kind == Kind.CONFLICT:
            may_read = rights.on_id(Right.READ, request.partition.topic_id) is None
            return reply if may_read else _without_version(request, reply)
        return reply
    if grant.monitors:
        return reply
    match reply:
        case Topics(topics):
            return Topics([topic for topic in topics if grant.sees(topic.name)])
        case Layout():
            return replace(reply, topics=[topic for topic in reply.topics if grant.sees(topic.name)])
        case Status(status):
            partitions = [it for it in status.partitions if grant.sees(it.topic)]
            # A problem's message and cure can name topics and file paths.
            problems = [replace(it, message=it.kind.replace("_", " "), cure=_WITHHELD) for it in status.problems]
            return Status(replace(status, partitions=partitions, problems=problems))
        case Groups(groups):
            return Groups([_group(rights, group) for group in groups if grant.may_use(group.name)])
        case Joined() if isinstance(request, JoinGroup) and request.kind == KAFKA_CONSUMER:
            # The group's leader needs the offers as they are, unless they name what it may not see.
            members = [_member(rights, KAFKA_CONSUMER, it, keep_user_data=True) for it in reply.members]
            return replace(reply, members=members)
        case Assigned():
            lineages = [it for it in reply.lineages if _shows(rights, it.partition)]
            return replace(reply, positions=_positions(rights, reply.positions), lineages=lineages)
    return reply


def _without_version(request: Append, conflict: Appended) -> Appended:
    """Hide the key's version from a token that may not read. Any right may learn the partition's end position.

    The leader's reason is always replaced, because it may be the remembered outcome of another batch that had the same
    sequence.
    """
    actual = WITHHELD_VERSION
    with suppress(Rejected):
        if options_of(Envelope.of(request.batch), request.batch).expected_position not in (None, conflict.position):
            actual = conflict.position
    return replace(conflict, reason=str(actual))


def _group(rights: Rights, group: GroupView) -> GroupView:
    if rights.grant.sees(EVERYTHING):
        return group
    members = [_member(rights, group.kind, it, keep_user_data=False) for it in group.members]
    return replace(group, members=members, positions=_positions(rights, group.positions))


def _member(rights: Rights, kind: str, member: MemberView, *, keep_user_data: bool) -> MemberView:
    """Filter a member's offer and share. Data in a format that we cannot parse may name any topic, so it is dropped."""
    kafka, sees = kind == KAFKA_CONSUMER, rights.grant.sees
    if share := member.share:
        held = share.partitions and [it for it in share.partitions if _shows(rights, it)]
        share = replace(share, partitions=held, data=share_within(share.data, sees) if kafka else b"")
    return replace(member, data=offer_within(member.data, sees, keep_user_data) if kafka else b"", share=share)


def _positions(rights: Rights, positions: list[SavedPosition]) -> list[SavedPosition]:
    return [it for it in positions if _shows(rights, it.partition)]


def _shows(rights: Rights, partition: PartitionId) -> bool:
    """A topic that this broker does not know yet is shown, or a consumer would lose its position and start over."""
    name = rights.topic_name(partition.topic_id)
    return not isinstance(name, str) or rights.grant.sees(name)
