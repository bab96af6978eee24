"""The checks of a token's rights that `request_table` names. Each returns the refusal, or None to allow the request."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from quorumlog.config.grants import EVERYTHING, Grant, Right
from quorumlog.protocol import requests
from quorumlog.protocol.ids import CATALOG
from quorumlog.protocol.replies import Code, Failure

_MAX_QUOTED_CHARACTERS = 255


class Rights(Struct, frozen=True):
    """A token's grant, with a lookup from topic id to name: requests carry ids, and grants list names."""

    grant: Grant
    topic_name: Callable[[str], str | Failure]

    def on_name(self, right: Right | None, topic: str, called: str | None = None) -> Failure | None:
        """With `right` None, any right will do. The refusal says `called` in place of a name that must stay hidden."""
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


# A token with `admin = ["*"]` may do everything, so these checks run only for other tokens.
RightsCheck = Callable[[Rights, Any], Failure | None]


def any_token(rights: Rights, request: object) -> None:
    """Allows every token. If the reply names topics or groups, `views.view_for` must filter it."""


def cluster_admin(rights: Rights, request: object) -> Failure:
    return Failure(Code.FORBIDDEN, f'token {rights.grant.name} may not manage the cluster: that takes admin = ["*"]')


def on_partition(right: Right) -> RightsCheck:
    return lambda rights, request: rights.on_id(right, request.partition.topic_id)


def on_topic(right: Right | None) -> RightsCheck:
    return lambda rights, request: rights.on_name(right, request.topic)


def create_topic(rights: Rights, request: requests.CreateTopic) -> Failure | None:
    return rights.on_name(Right.ADMIN, request.name)


def alter_topic(rights: Rights, request: requests.AlterTopic) -> Failure | None:
    return rights.on_id(Right.ADMIN, request.topic_id)


def on_group(rights: Rights, request: requests.GroupRequest) -> Failure | None:
    return rights.on_group(request.group)


def positions(rights: Rights, request: requests.Positions) -> Failure | None:
    """Any right shows a partition's range, which conditional appends need. A search reveals records, so needs read."""
    searches = request.key is not None or request.time_ms is not None
    return rights.on_id(Right.READ if searches else None, request.partition.topic_id)


def delete_topic(rights: Rights, request: requests.DeleteTopic) -> Failure | None:
    """A deleted topic passes, so that the retry of a deletion that succeeded also succeeds."""
    return _unless_deleted(rights.on_id(Right.ADMIN, request.topic_id))


def commit_positions(rights: Rights, request: requests.CommitPositions) -> Failure | None:
    """Needs the group, and read on each topic. A deleted topic passes, since the coordinator drops its positions."""
    topic_ids = dict.fromkeys(saved.partition.topic_id for saved in request.positions)
    refusals = (_unless_deleted(rights.on_id(Right.READ, topic_id)) for topic_id in topic_ids)
    return rights.on_group(request.group) or next(filter(None, refusals), None)


def back_up(rights: Rights, request: object) -> Failure | None:
    """Needs every topic and group: with less, a backup would look complete and not be."""
    if rights.grant.allows(Right.READ, EVERYTHING) and rights.grant.may_use(EVERYTHING):
        return None
    cure = 'that takes read = ["*"] and groups = ["*"]'
    return Failure(Code.FORBIDDEN, f"token {rights.grant.name} may not back up the cluster: {cure}")


def describe_group(rights: Rights, request: requests.DescribeGroup) -> Failure | None:
    return None if rights.grant.monitors else rights.on_group(request.group)


def _unless_deleted(refusal: Failure | None) -> Failure | None:
    return None if refusal and refusal.code is Code.TOPIC_NOT_FOUND else refusal
