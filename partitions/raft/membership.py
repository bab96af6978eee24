"""Which configuration may follow which, and the steps from one set of voters to another."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from .entries import Configuration, Member


class MembershipGoal(Struct, frozen=True, array_like=True):
    """The wanted voters, and those that follow without a vote. A goal never overrides one of a higher version."""

    voters: tuple[Member, ...]
    version: int
    learners: tuple[Member, ...] = ()

    def is_met_by(self, configuration: Configuration) -> bool:
        settled = not configuration.joint and set(configuration.learners) == set(self.learners)
        return settled and configuration.version == self.version and set(configuration.voters) == set(self.voters)


def why_unsafe(current: Configuration, proposed: Configuration) -> str | None:
    """Why `proposed` may not follow `current`, or None if it may.

    Replicas switch configuration at different moments, so every quorum of one must overlap every quorum of the next.
    Otherwise each could elect a leader in the same term. That holds if at most one voter changes (thesis §4.1), or if
    the change goes through a joint configuration (paper §6).
    """
    old, new = set(current.voters), set(proposed.voters)
    if not new:
        return "a group needs at least one voter"
    if len(new) != len(proposed.voters) or any(map(proposed.is_voter, proposed.learners)):
        return "a member is named twice"
    if current.joint:
        return None if new == old and not proposed.joint else "a joint configuration can only give way to its new half"
    if proposed.joint:
        return None if set(proposed.outgoing) == old else "a joint configuration's old half must be the present voters"
    return None if len(old ^ new) <= 1 else "changing more than one voter takes a joint configuration"


def next_step(
    current: Configuration, goal: MembershipGoal | None, caught_up: Callable[[Member], bool]
) -> Configuration | None:
    """The configuration that should now follow the committed one, if any.

    New voters first join as learners, so that commits do not wait while they catch up (thesis §4.2.1). Then comes the
    joint configuration, and then the new voters alone (paper §6).
    """
    if current.joint:
        return replace(current, outgoing=())
    if goal is None or goal.version < current.version:
        return None
    newcomers = tuple(member for member in goal.voters if member not in current.voters)
    learners = tuple(member for member in goal.learners if member not in current.voters)
    if newcomers + learners != current.learners or goal.version > current.version:
        return Configuration(current.voters, learners=newcomers + learners, version=goal.version)
    if goal.is_met_by(current) or not all(map(caught_up, newcomers)):
        return None
    promoted = Configuration(goal.voters, outgoing=current.voters, learners=learners, version=goal.version)
    # A joint configuration cannot be undone. Enter it only when the new voters can commit, or the group would stall.
    return promoted if Configuration(goal.voters).has_quorum(caught_up) else None
