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


def objection(current: Configuration, proposed: Configuration) -> str | None:
    """Why `proposed` may not follow `current`. If it may, every quorum of one overlaps every quorum of the other."""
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
    """What should follow a committed configuration now, if anything: learners, then both halves, then the new half."""
    if current.joint:
        return replace(current, outgoing=())
    if goal is None or goal.version < current.version:
        return None
    newcomers = tuple(member for member in goal.voters if member not in current.voters)
    onlookers = tuple(member for member in goal.learners if member not in current.voters)
    if newcomers + onlookers != current.learners or goal.version > current.version:
        return Configuration(current.voters, learners=newcomers + onlookers, version=goal.version)
    if goal.is_met_by(current) or not all(map(caught_up, newcomers)):
        return None
    promoted = Configuration(goal.voters, outgoing=current.voters, learners=onlookers, version=goal.version)
    # A joint configuration cannot be taken back, so it is entered only when its new half is able to commit.
    return promoted if Configuration(goal.voters).has_quorum(caught_up) else None
