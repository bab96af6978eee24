"""When a leader gives up its office unasked: it has no majority, or hung disks keep its majority from committing."""

from collections.abc import Collection, Iterable

from .appender import LeaderAppender
from .context import RaftContext
from .entries import Member
from .follower_contact import FollowerContact


def must_step_down(context: RaftContext, contacts: Iterable[FollowerContact]) -> bool:
    quorum_configuration = context.quorum_configuration
    if context.disk_stalled and not quorum_configuration.has_quorum(context.me.__eq__):
        return True
    return not quorum_configuration.has_quorum(_present(context, contacts).__contains__)


def is_held_up(
    context: RaftContext, contacts: Collection[FollowerContact], appenders: Iterable[LeaderAppender]
) -> bool:
    quorum_configuration = context.quorum_configuration
    # A follower whose disk hangs still answers heartbeats. If that alone keeps this leader in office, it commits
    # nothing, and its loyal followers keep out a majority that could.
    stalled = {contact.follower for contact in contacts if contact.disk_stalled}
    # So it is with one that waits for a read of this leader's disk, though another leader could count on that one.
    held_up = stalled | {appender.follower for appender in appenders if appender.starved}
    stuck = bool(held_up) and not quorum_configuration.has_quorum((_present(context, contacts) - held_up).__contains__)
    return stuck and quorum_configuration.has_quorum(lambda member: member != context.me and member not in stalled)


def _present(context: RaftContext, contacts: Iterable[FollowerContact]) -> set[Member]:
    return {context.me, *(contact.follower for contact in contacts if contact.present)}
