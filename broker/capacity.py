"""How many partitions a broker is given. Moves may pass the limit, or a full cluster could not replace a broker."""

from collections import Counter
from collections.abc import Iterable

from ..protocol.errors import Rejected
from ..protocol.limits import MAX_BROKER_PARTITIONS
from .catalog.model import Placement, TopicEntry


def check_room(topics: Iterable[TopicEntry], new: Iterable[Placement]) -> None:
    held = _replicas_by_broker(placement for topic in topics for placement in topic.placements)
    for broker, more in sorted(_replicas_by_broker(new).items()):
        if held[broker] + more > MAX_BROKER_PARTITIONS:
            raise Rejected(
                f"broker {broker} holds {held[broker]:,} partitions, and {more:,} more would pass its limit of "
                f"{MAX_BROKER_PARTITIONS:,}: ask for fewer, delete a topic, or add a broker"
            )


def _replicas_by_broker(placements: Iterable[Placement]) -> Counter[int]:
    return Counter(voter.broker for placement in placements for voter in placement.voters)
