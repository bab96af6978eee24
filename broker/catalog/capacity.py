"""The limit on a broker's partitions. Moves may exceed it, or else a full cluster could not replace a broker."""

from collections import Counter
from collections.abc import Iterable

from quorumlog.protocol.errors import Rejected
from quorumlog.protocol.limits import MAX_BROKER_PARTITIONS

from .tally import Tally


def check_room(tally: Tally, new: Iterable[int]) -> None:
    """`new` names a broker for each replica that is asked for."""
    held = tally.held
    for broker, more in sorted(Counter(new).items()):
        if held[broker] + more > MAX_BROKER_PARTITIONS:
            raise Rejected(
                f"broker {broker} holds {held[broker]:,} partitions, and {more:,} more would pass its limit of "
                f"{MAX_BROKER_PARTITIONS:,}: ask for fewer, delete a topic, or add a broker"
            )
