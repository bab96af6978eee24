"""How one partition's placement changes. Each function gives the new placement, and leaves the old as it is."""

from collections.abc import Sequence

from msgspec.structs import replace

from quorumlog.partitions.raft.entries import Member
from quorumlog.partitions.storage.incarnations import incarnation_of

from .model import BrokerEntry, Placement

MAX_SYSTEM_VOTERS = 5  # more would slow each commit, and a small team's cluster seldom loses three brokers at once


def member_for(broker: BrokerEntry, version: int) -> Member:
    """The disk is part of who a member is, so a wiped broker that replays the catalog cannot become its old self."""
    return Member(broker.id, incarnation_of(broker.disk_id, version))


def with_voters(old: Placement, voters: Sequence[Member], learners: Sequence[Member] = ()) -> Placement:
    """A new order of the same voters is no move. Whoever is dropped stays in `leaving` until the move has finished."""
    if set(voters) == set(old.voters) and tuple(learners) == old.learners:
        return replace(old, voters=tuple(voters))
    leaving = tuple(member for member in old.voters + old.leaving if member not in voters)
    version = old.version + 1
    return replace(old, voters=tuple(voters), learners=tuple(learners), leaving=leaving, version=version, moving=True)


def moved_to(old: Placement, brokers: Sequence[BrokerEntry]) -> Placement:
    voters = [old.member_in(it.id, it.disk_id) or member_for(it, old.version + 1) for it in brokers]
    same_brokers = {it.id for it in brokers} == set(old.brokers)
    origin = old.origin if same_brokers else old.origin or tuple(old.brokers)
    return replace(with_voters(old, voters), queued=(), origin=origin)


def with_replicas(old: Placement, replicas: int) -> Placement:
    former = 0 if replicas == len(old.origin or old.voters) else old.former_replicas or old.replicas
    return replace(old, replicas=replicas, former_replicas=former)


def renewed(old: Placement, member: Member) -> Placement:
    """Put a new member in the place of the voter on its broker, if there is one.

    If that broker's replica is leaving, the new member is added to `leaving`: a forced recovery finds a copy that was
    set aside only on a broker that has a replica.
    """
    if member.broker not in old.brokers and old.member_on(member.broker) and member not in old.leaving:
        return replace(old, leaving=(*old.leaving, member), version=old.version + 1)
    return with_voters(old, [member if voter.broker == member.broker else voter for voter in old.voters])


def system_placement(old: Placement, number: int, brokers: Sequence[BrokerEntry], staying: Sequence[int]) -> Placement:
    """Every broker has a replica. Voters stay voters until they leave, and the rest are learners."""
    voters = [n for n in old.brokers if n in staying]
    # A second voter would tolerate no failure and double the ways to have one, so it waits for a third.
    wanted = 1 if len(staying) == 2 and len(old.voters) == 1 else MAX_SYSTEM_VOTERS
    voters += [n for n in staying if n not in voters][: max(0, wanted - len(voters))]
    members = {it.id: member_for(it, it.system_versions[number]) for it in brokers}
    return with_voters(old, [members[n] for n in voters], [it for n, it in members.items() if n not in voters])
