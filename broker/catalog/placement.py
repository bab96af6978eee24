"""Which brokers get a partition's replicas, and in what order they should lead."""

from collections.abc import Mapping, Sequence

from .model import BrokerEntry, Placement


def eligible(brokers: Sequence[int], alive: Sequence[int], replicas: int) -> list[int]:
    """The live brokers, and only as many others as it takes, so that a new partition has a majority to start with."""
    live = [broker for broker in brokers if broker in alive]
    others = [broker for broker in brokers if broker not in alive]
    return sorted(live + others[: max(0, replicas - len(live))])


def spread(brokers: Sequence[int], turn: int, replicas: int) -> list[int]:
    """First replicas go round-robin. The others rotate each lap, so a dead broker's leaderships spread evenly."""
    lap, first = divmod(turn, len(brokers))
    others = [*brokers[first + 1 :], *brokers[:first]]
    shift = lap % len(others) if others else 0
    return [brokers[first], *others[shift:], *others[:shift]][:replicas]


def leader_order(placement: Placement, brokers: Mapping[int, BrokerEntry]) -> tuple[int, ...]:
    """A transfer's target, then brokers of higher priority, then the order of placement."""
    known = [n for n in placement.brokers if n in brokers]
    return tuple(sorted(known, key=lambda n: (n != placement.preferred, -brokers[n].priority)))
