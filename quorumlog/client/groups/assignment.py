"""How a group's leader shares each topic's partitions out: evenly, moving few, and never from under a holder.

A partition moves in two generations. In the first it stays in its holder's share, marked as leaving, so that the holder
can finish with it and commit. The holder then joins again without it, and the second gives it to another.
"""

import heapq
from typing import Annotated

from msgspec import DecodeError, Meta, Struct
from msgspec.msgpack import Decoder, encode

from quorumlog.protocol.groups import MemberView, Share
from quorumlog.protocol.ids import PartitionId, TopicId
from quorumlog.protocol.limits import MAX_TOPIC_PARTITIONS

KIND = "quorumlog"
PROTOCOL = "sticky"


class StickyOffer(Struct, frozen=True, array_like=True):
    """The data of a member's offer. New fields go last, with a default."""

    topic_id: TopicId
    partitions: Annotated[int, Meta(ge=1, le=MAX_TOPIC_PARTITIONS)]
    kept: list[int] = []  # those that it would be slowest to give up come first
    leaving: list[int] = []


class StickyShare(Struct, frozen=True, array_like=True):
    """The data of a member's share. `awaits` says that it is due partitions which others have yet to give up."""

    leaving: list[int] = []
    awaits: bool = False


GRANTS = Decoder(StickyShare)
_CLAIMS = Decoder(StickyOffer)


def claim_of(member: MemberView) -> StickyOffer | None:
    try:
        return _CLAIMS.decode(member.data)
    except DecodeError:
        return None


def share_out(members: list[MemberView]) -> list[Share]:
    """A member whose offer cannot be read gets nothing."""
    by_topic: dict[str, list[tuple[MemberView, StickyOffer]]] = {}
    for member in members:
        if claim := claim_of(member):
            by_topic.setdefault(claim.topic_id, []).append((member, claim))
    return [share for topic_id, rivals in by_topic.items() for share in _share_topic(topic_id, rivals)]


class _Plan:
    def __init__(self, member: MemberView, claim: StickyOffer, free: dict[int, None]) -> None:
        # The coordinator's word on the last generation limits what a member can claim.
        granted = (member.share.partitions or ()) if member.share else ()
        held = {partition.number for partition in granted if partition.topic_id == claim.topic_id}
        self.member = member.id
        self.kept = [number for number in claim.kept if number in held and _take(free, number)]
        self.leaving = [number for number in claim.leaving if number in held and _take(free, number)]
        self.quota = 0


def _take(free: dict[int, None], number: int) -> bool:
    return free.pop(number, False) is None


def _share_topic(topic_id: str, rivals: list[tuple[MemberView, StickyOffer]]) -> list[Share]:
    partitions = min(claim.partitions for _, claim in rivals)
    free = dict.fromkeys(range(partitions))
    plans = [_Plan(member, claim, free) for member, claim in rivals]
    each, extra = divmod(partitions, len(plans))
    for rank, plan in enumerate(sorted(plans, key=lambda plan: -len(plan.kept))):
        plan.quota = each + (rank < extra)
        plan.leaving += plan.kept[plan.quota :]
        del plan.kept[plan.quota :]
    openings = [(load, index) for index, plan in enumerate(plans) for load in range(len(plan.kept), plan.quota)]
    for number, (_, index) in zip(free, heapq.nsmallest(len(free), openings), strict=True):
        plans[index].kept.append(number)
    return [
        Share(
            plan.member,
            [PartitionId(topic_id, number) for number in sorted(plan.kept + plan.leaving)],
            encode(StickyShare(plan.leaving, awaits=len(plan.kept) < plan.quota)),
        )
        for plan in plans
    ]
