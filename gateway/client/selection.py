"""Which records a read covers: its checked arguments, and where they put it in each partition."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from ...protocol.cluster import PositionRange
from ...protocol.errors import PositionOutOfRange, Rejected
from ...protocol.requests import Consistency
from . import arguments
from .routes import Route

StartLike = Literal["earliest", "latest"] | int | Mapping[int, int]
ConsistencyName = Literal["linearizable", "lease", "local"]


class Selection(Struct, frozen=True):
    topic: str
    partition: int | None
    start: str | int | dict[int, int]
    last: int | None
    limit: int | None
    follow: bool
    consistency: Consistency

    def partitions(self, route: Route) -> list[int]:
        if isinstance(self.start, dict):
            for number in self.start:
                route.checked(number)
        if self.partition is not None:
            return [route.checked(self.partition)]
        if isinstance(self.start, int) and route.topic.partitions > 1:
            raise Rejected(
                f"a position belongs to one partition, and topic {self.topic} has {route.topic.partitions}; "
                "name the partition"
            )
        return list(range(route.topic.partitions))

    def first_position(self, held: PositionRange) -> tuple[int, bool]:
        """Where to begin, and whether that just means "as early as there is", so that it may follow retention up."""
        if self.last is not None:
            return max(held.start, held.end - self.last), True
        position = self.start.get(held.partition, "earliest") if isinstance(self.start, dict) else self.start
        if isinstance(position, str):
            return (held.start, True) if position == "earliest" else (held.end, False)
        if not held.start <= position <= held.end:
            raise out_of_range(self.topic, position, held)
        return position, False


def select(
    topic: str,
    partition: int | None,
    start: StartLike,
    last: int | None,
    limit: int | None,
    follow: bool,
    consistency: str,
) -> Selection:
    checked: str | int | dict[int, int]
    if isinstance(start, str):
        if start not in ("earliest", "latest"):
            raise ValueError(
                f"start must be 'earliest', 'latest', a position or {{partition: position}}, not {start!r}"
            )
        checked = start
    elif isinstance(start, Mapping):
        checked = {arguments.number("partition", n): arguments.number("a position", at) for n, at in start.items()}
    else:
        checked = arguments.number("a position to start from", start)
    if last is not None and checked != "earliest":
        raise ValueError("start and last both say where to begin; give one of them")
    return Selection(
        arguments.topic_name(topic),
        arguments.optional_number("partition", partition),
        checked,
        arguments.optional_number("last", last),
        arguments.optional_number("limit", limit),
        bool(follow),
        arguments.consistency_of(consistency),
    )


def out_of_range(topic: str, position: int, held: PositionRange) -> PositionOutOfRange:
    what = f"position {position} of {topic}/{held.partition}"
    if position > held.end:
        message = f"{what} is past the end: the next record gets position {held.end}; read from there, or from latest"
    else:
        kept = f"{held.start}-{held.end - 1}" if held.end > held.start else f"nothing before {held.start}"
        message = f"{what} is gone: retention keeps {kept}; read from earliest"
    return PositionOutOfRange(message, held.start, held.end)
