"""How a cluster describes changes to where replicas are. The catalog and the groups' partition have no topic name."""

from msgspec import Struct


class Move(Struct, frozen=True, array_like=True):
    """A partition's change of brokers. Each list starts with the preferred leader.

    If both lists hold the same brokers, the move changes the leader or rebuilds a replica.
    """

    topic: str
    partition: int
    source: list[int]
    target: list[int]
    waiting: bool  # for its turn
    obstacle: str  # what it is likely to be held up by, if anything


class Loss(Struct, frozen=True, array_like=True):
    """A partition that has lost its majority. It would go on from `heir`'s copy, or without one begin again empty."""

    topic: str
    partition: int
    heir: int | None  # the broker that has the best surviving copy
    end: int | None  # the position that follows the copy's last record, unless it is damaged or set aside


def label_of(topic: str, partition: int) -> str:
    return f"{topic}/{partition}" if topic else ("the catalog", "the groups")[partition]
