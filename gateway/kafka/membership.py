"""Joining a classic consumer group, staying in it, and leaving it."""

from quorumlog.protocol.errors import Rejected
from quorumlog.protocol.groups import Offer, Share
from quorumlog.protocol.ids import new_id
from quorumlog.protocol.limits import MAX_MEMBER_TIMEOUT_MS, check_group_name
from quorumlog.protocol.replies import Assigned, Done, Joined
from quorumlog.protocol.requests import GroupHeartbeat, GroupRequest, JoinGroup, LeaveGroup, SyncGroup

from .errors import KafkaError, KafkaRefusal
from .session import KafkaSession
from .wire import Message, Response

_MIN_SESSION_MS = 100
_ID_FIRST_VERSION = 4  # from here on a member is given its id before it joins, so that a retry is recognised
_MAX_CLIENT_CHARACTERS = 200
_MAX_PENDING_MEMBERS = 100


def group_name(name: str) -> str:
    try:
        check_group_name(name)
    except Rejected as error:
        raise KafkaRefusal(KafkaError.INVALID_GROUP_ID, str(error)) from None
    return name


class Membership:
    """Turns one connection's JoinGroup, SyncGroup, Heartbeat and LeaveGroup into native requests."""

    def __init__(self, session: KafkaSession) -> None:
        self._session = session
        # Ids that were given out here and have yet to join. Any other that the group does not know has been dropped.
        self._pending_members: dict[str, None] = {}

    async def join(self, request: Message, version: int) -> Response:
        member = request.member_id
        try:
            group_name(request.group_id)
            if request.group_instance_id is not None:
                raise KafkaRefusal(KafkaError.UNSUPPORTED_VERSION)  # as a Kafka without static membership says
            if not _MIN_SESSION_MS <= request.session_timeout_ms <= MAX_MEMBER_TIMEOUT_MS:
                raise KafkaRefusal(KafkaError.INVALID_SESSION_TIMEOUT)
            if not request.protocol_type or not request.protocols:
                raise KafkaRefusal(KafkaError.INCONSISTENT_GROUP_PROTOCOL)
            if not member:
                member = self._new_member()
                if version >= _ID_FIRST_VERSION:
                    raise KafkaRefusal(KafkaError.MEMBER_ID_REQUIRED)
            joined = await self._session.ask(self._join_request(request, member), Joined)
        except KafkaRefusal as refusal:
            given = member if refusal.code is KafkaError.MEMBER_ID_REQUIRED else request.member_id
            return {"error_code": refusal.code, "member_id": given, "members": []}
        self._pending_members.pop(member, None)
        return {
            "generation_id": joined.generation,
            "protocol_name": joined.protocol,
            "leader": joined.leader,
            "member_id": member,
            "members": [{"member_id": it.id, "metadata": it.data} for it in joined.members],
        }

    async def sync(self, request: Message, version: int) -> Response:
        shares = [Share(it.member_id, None, bytes(it.assignment)) for it in request.assignments]
        try:
            group = group_name(request.group_id)
            assigned = await self._session.ask(
                SyncGroup(group, request.member_id, request.generation_id, shares), Assigned
            )
        except KafkaRefusal as refusal:
            return {"error_code": refusal.code}
        return {"assignment": assigned.share.data}

    async def heartbeat(self, request: Message, version: int) -> Response:
        return await self._tell(request, GroupHeartbeat(request.group_id, request.member_id, request.generation_id))

    async def leave(self, request: Message, version: int) -> Response:
        return await self._tell(request, LeaveGroup(request.group_id, request.member_id))

    async def _tell(self, request: Message, native: GroupRequest) -> Response:
        try:
            group_name(request.group_id)
            await self._session.ask(native, Done)
        except KafkaRefusal as refusal:
            return {"error_code": refusal.code}
        return {}

    def _new_member(self) -> str:
        member = f"{self._client}-{new_id(self._session.service.random)}"
        self._pending_members[member] = None
        if len(self._pending_members) > _MAX_PENDING_MEMBERS:
            del self._pending_members[next(iter(self._pending_members))]
        return member

    def _join_request(self, request: Message, member: str) -> JoinGroup:
        offers = [Offer(it.name, bytes(it.metadata)) for it in request.protocols]
        session_ms, rebalance_ms = request.session_timeout_ms, min(request.rebalance_timeout_ms, MAX_MEMBER_TIMEOUT_MS)
        timeouts = session_ms, rebalance_ms if rebalance_ms > 0 else session_ms
        generation = 0 if member in self._pending_members else None
        return JoinGroup(request.group_id, member, generation, request.protocol_type, offers, *timeouts, self._client)

    @property
    def _client(self) -> str:
        return self._session.client_id[:_MAX_CLIENT_CHARACTERS]
