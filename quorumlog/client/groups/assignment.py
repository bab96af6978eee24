"""The cooperative sticky assignor: the group's leader spreads each topic's partitions evenly, and moves few.

A partition moves in two generations, so that it never has two owners. In the first it stays in its owner's share,
marked as leaving, and the owner finishes with it and commits. The owner then joins again without it, and the second
generation gives it to another member.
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
    """What a member sends when it joins: its topic, and the partitions it owns. New fields go last, with a default."""

    topic_id: TopicId
    partitions: Annotated[int, Meta(ge=1, le=MAX_TOPIC_PARTITIONS)]
    kept: list[int] = []  # those that it would be slowest to give up come first
    leaving: list[int] = []


class StickyShare(Struct, frozen=True, array_like=True):
    """What a member gets besides its partitions. `awaits` means that more will come once others release them."""

    leaving: list[int] = []
    awaits: bool = False


SHARE_DECODER = Decoder(StickyShare)
_OFFER_DECODER = Decoder(StickyOffer)


def offer_of(member: MemberView) -> StickyOffer | None:
    try:
        return _OFFER_DECODER.decode(member.data)
    except DecodeError:
        return None


def assign_partitions(members: list[MemberView]) -> list[Share]:
    """Each member's share of its topic. A member whose offer cannot be decoded gets nothing."""
    by_topic: dict[str, list[tuple[MemberView, StickyOffer]]] = {}
    for member in members:
        if offer := offer_of(member):
            by_topic.setdefault(offer.topic_id, []).append((member, offer))
    return [share for topic_id, subscribers in by_topic.items() for share in _share_topic(topic_id, subscribers)]


class _Plan:
    """One member's assignment while it is being worked out."""

    def __init__(self, member: MemberView, offer: StickyOffer, free: dict[int, None]) -> None:
        # A member keeps only partitions that the coordinator says it had in the last generation.
        assigned = (member.share.partitions or ()) if member.share else ()
        held = {partition.number for partition in assigned if partition.topic_id == offer.topic_id}
        self.member = member.id
        self.kept = [number for number in offer.kept if number in held and _take(free, number)]
        self.leaving = [number for number in offer.leaving if number in held and _take(free, number)]
        self.quota = 0


def _take(free: dict[int, None], number: int) -> bool:
    return free.pop(number, False) is None


def _share_topic(topic_id: str, subscribers: list[tuple[MemberView, StickyOffer]]) -> list[Share]:
    partitions = min(offer.partitions for _, offer in subscribers)
    free = dict.fromkeys(range(partitions))
    plans = [_Plan(member, offer, free) for member, offer in subscribers]
    each, extra = divmod(partitions, len(plans))
    for rank, plan in enumerate(sorted(plans, key=lambda plan: -len(plan.kept))):
        plan.quota = each + (rank < extra)
        plan.leaving += plan.kept[plan.quota :]
        del plan.kept[plan.quota :]
    vacancies = [(load, index) for index, plan in enumerate(plans) for load in range(len(plan.kept), plan.quota)]
    for number, (_, index) in zip(free, heapq.nsmallest(len(free), vacancies), strict=True):
        plans[index].kept.append(number)
    return [
        Share(
            plan.member,
            [PartitionId(topic_id, number) for number in sorted(plan.kept + plan.leaving)],
            encode(StickyShare(plan.leaving, awaits=len(plan.kept) < plan.quota)),
        )
        for plan in plans
    ]
