"""A consumer's checked arguments."""

from msgspec import Struct

from quorumlog.client import arguments

_SHORTEST_SESSION_S = 0.1
LONGEST_SESSION_S = 24 * 3600


class ConsumerConfig(Struct, frozen=True):
    """The arguments of `consumer`, after `consumer_config` has checked them."""

    topic: str
    group: str
    follow: bool
    auto_commit: bool
    session_s: float
    skip_expired: bool


def consumer_config(
    topic: str, group: str, follow: bool, auto_commit: bool, session_timeout: float, skip_expired: bool
) -> ConsumerConfig:
    return ConsumerConfig(
        arguments.topic_name(topic),
        arguments.group_name(group),
        bool(follow),
        bool(auto_commit),
        arguments.seconds_between("session_timeout", session_timeout, _SHORTEST_SESSION_S, LONGEST_SESSION_S),
        bool(skip_expired),
    )
