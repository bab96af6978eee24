"""What a token may ask for, and see in the reply. A new request gets a line in RULES, or it is refused."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from quorumlog.config.grants import EVERYTHING, Grant, Right
from quorumlog.protocol import requests
from quorumlog.protocol.ids import CATALOG
from quorumlog.protocol.replies import Code, Failure

_MAX_QUOTED_CHARACTERS = 255


class Rights(Struct, frozen=True):
    """A grant, and a way from topic ids to the names that it goes by. Each method gives the refusal, or None."""

    grant: Grant
    topic_name: Callable[[str], str | Failure]

    def on_name(self, right: Right | None, topic: str, called: str | None = None) -> Failure | None:
        """A right of None asks for any. `called` stands in for a name that the caller must not learn."""
        if self.grant.allows(right, topic) if right else self.grant.sees(topic):
            return None
        cure = f"add it to the token's `{right}`" if right else "add it to the token's `read`, `write` or `admin`"
        return self._refuse(f"has no {f'{right} ' if right else ''}right on topic", called or topic, cure)

    def on_id(self, right: Right | None, topic_id: str) -> Failure | None:
        if topic_id == CATALOG.topic_id:
            return cluster_admin(self, None)
        name = self.topic_name(topic_id)
        if not isinstance(name, str):
            return name
        return self.on_name(right, name, called=None if self.grant.sees(name) else "with that id")

    def on_group(self, group: str) -> Failure | None:
        if self.grant.may_use(group):
            return None
        return self._refuse("may not use group", group, "add it to the token's `groups`")

    def _refuse(self, fault: str, name: str, cure: str) -> Failure:
        quoted = name[:_MAX_QUOTED_CHARACTERS]
        return Failure(Code.FORBIDDEN, f"token {self.grant.name} {fault} {quoted}: {cure} in the brokers' token file")


# A token with `admin = ["*"]` passes every rule, so rules are put only to the others.
Rule = Callable[[Rights, Any], Failure | None]


def any_token(rights: Rights, request: object) -> None:
    """If the reply names topics or groups, `views` must cut it down."""


def cluster_admin(rights: Rights, request: object) -> Failure:
    return Failure(Code.FORBIDDEN, f'token {rights.grant.name} may not manage the cluster: that takes admin = ["*"]')


def on_partition(right: Right) -> Rule:
    return lambda rights, request: rights.on_id(right, request.partition.topic_id)


def on_topic_id(right: Right) -> Rule:
    return lambda rights, request: rights.on_id(right, request.topic_id)


def on_group(rights: Rights, request: Any) -> Failure | None:
    return rights.on_group(request.group)


def _positions(rights: Rights, request: requests.Positions) -> Failure | None:
    """A writer may learn where a partition ends, for its conditions. A search tells of the records."""
    searches = request.key is not None or request.time_ms is not None
    return rights.on_id(Right.READ if searches else None, request.partition.topic_id)


def _delete_topic(rights: Rights, request: requests.DeleteTopic) -> Failure | None:
    """The retry of a deletion that succeeded finds no topic."""
    return _unless_deleted(rights.on_id(Right.ADMIN, request.topic_id))


def _commit(rights: Rights, request: requests.CommitPositions) -> Failure | None:
    """The coordinator drops positions on deleted topics."""
    topic_ids = dict.fromkeys(saved.partition.topic_id for saved in request.positions)
    refusals = (_unless_deleted(rights.on_id(Right.READ, topic_id)) for topic_id in topic_ids)
    return rights.on_group(request.group) or next(filter(None, refusals), None)


def _back_up(rights: Rights, request: object) -> Failure | None:
    """A token that sees less would make a backup that only looks whole."""
    if rights.grant.allows(Right.READ, EVERYTHING) and rights.grant.may_use(EVERYTHING):
        return None
    cure = 'that takes read = ["*"] and groups = ["*"]'
    return Failure(Code.FORBIDDEN, f"token {rights.grant.name} may not back up the cluster: {cure}")


def _describe_group(rights: Rights, request: requests.DescribeGroup) -> Failure | None:
    return None if rights.grant.monitors else rights.on_group(request.group)


def _unless_deleted(refusal: Failure | None) -> Failure | None:
    return None if refusal and refusal.code is Code.TOPIC_NOT_FOUND else refusal


RULES: dict[type, Rule] = {
    requests.Append: on_partition(Right.WRITE),
    requests.Fetch: on_partition(Right.READ),
    requests.Positions: _positions,
    requests.ListSources: on_partition(Right.READ),
    requests.ForgetSources: on_partition(Right.WRITE),
    # Topics.
    requests.Locate: lambda rights, request: rights.on_name(None, request.topic),
    requests.ListTopics: any_token,
    requests.CreateTopic: lambda rights, request: rights.on_name(Right.ADMIN, request.name),
    requests.AlterTopic: on_topic_id(Right.ADMIN),
    requests.CheckAdmin: lambda rights, request: rights.on_name(Right.ADMIN, request.topic),
    requests.DeleteTopic: _delete_topic,
    # Groups.
    requests.JoinGroup: on_group,
    requests.SyncGroup: on_group,
    requests.GroupHeartbeat: on_group,
    requests.LeaveGroup: on_group,
    requests.CommitPositions: _commit,
    requests.DescribeGroup: _describe_group,
    requests.DeleteGroup: on_group,
    requests.ListGroups: any_token,
    # The cluster.
    requests.Summarize: _back_up,
    requests.Restore: cluster_admin,
    requests.GetStatus: any_token,
    requests.GetDigests: cluster_admin,
    requests.GetLayout: any_token,
    requests.TransferLeader: cluster_admin,
    requests.MoveReplicas: cluster_admin,
    requests.Rebalance: cluster_admin,
    requests.RemoveBroker: cluster_admin,
    requests.ListMoves: cluster_admin,
    requests.CancelMoves: cluster_admin,
    requests.ForceRecover: cluster_admin,
}
