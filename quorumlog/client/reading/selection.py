"""Which records a read covers: its checked arguments, and where they put it in each partition."""

from collections.abc import Mapping
from copy import copy
from datetime import UTC, datetime, timedelta
from typing import Literal

from msgspec import Struct

from quorumlog.client import arguments
from quorumlog.client.routing.routes import Route
from quorumlog.protocol.checkpoint import Checkpoint, checkpoint_of, places_of
from quorumlog.protocol.cluster import PositionRange, Topic, not_indexed
from quorumlog.protocol.epochs import current_epoch, resume_at
from quorumlog.protocol.errors import PositionOutOfRange, Rejected, StaleCheckpoint
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.partitioner import partition_for_key
from quorumlog.protocol.records import Data
from quorumlog.protocol.replies import Span
from quorumlog.protocol.requests import Consistency, Positions

StartLike = Literal["earliest", "latest"] | int | datetime | Mapping[int, int] | Checkpoint
_Start = str | int | datetime | dict[int, int] | Checkpoint
ConsistencyName = Literal["linearizable", "lease", "local"]

_EPOCH = datetime.fromtimestamp(0, UTC)
_MILLISECOND = timedelta(milliseconds=1)


class Selection(Struct, frozen=True):
    """The arguments of `read`, after `select` has checked them."""

    topic: str
    partition: int | None
    start: _Start
    key: bytes | None
    last: int | None
    limit: int | None
    follow: bool
    consistency: Consistency
    create: bool = False  # a cluster that makes topics on first use may make this one

    def partitions(self, route: Route) -> list[int]:
        if isinstance(self.start, Checkpoint):
            check_topic(self.start, route.topic)
        if isinstance(self.start, dict):
            for number in self.start:
                route.checked(number)
        if self.key is not None and not route.topic.index_keys:
            raise Rejected(not_indexed(self.topic))
        if self.partition is not None:
            return [route.checked(self.partition)]
        if self.key is not None:
            return [partition_for_key(self.key, route.topic.partitions)]
        if isinstance(self.start, int) and route.topic.partitions > 1:
            raise Rejected(
                f"a position belongs to one partition, and topic {self.topic} has {route.topic.partitions}; "
                "name the partition"
            )
        return list(range(route.topic.partitions))

    def short_read_start(self, route: Route) -> tuple[int, int] | None:
        """The partition and position of a read that one fetch may well finish, if both are known without asking."""
        position = 0 if self.start == "earliest" else self.start
        if self.follow or self.last is not None or not isinstance(position, int) or route.gone:
            return None
        partitions = route.topic.partitions
        if self.key is None:
            number = self.partition if self.limit else None  # only a Locate could tell which partitions are "all"
        elif route.topic.index_keys:  # such a topic never grows
            number = self.partition if self.partition is not None else partition_for_key(self.key, partitions)
        else:
            return None
        return (number, position) if number is not None and number < partitions else None

    def positions_request(self, partition: PartitionId) -> Positions:
        if isinstance(self.start, datetime):
            return Positions(partition, self.consistency, time_ms=max(0, -((_EPOCH - self.start) // _MILLISECOND)))
        if self.key is not None and self.last is not None:
            return Positions(partition, self.consistency, key=self.key, last=self.last)
        return Positions(partition, self.consistency)

    def first_position(self, number: int, held: Span) -> tuple[int, bool]:
        """Where to begin, and whether that just means "as early as there is", so that it may follow retention up."""
        if held.found is not None:
            return held.found, True
        if self.last is not None:
            return max(held.start, held.end - self.last), True
        if isinstance(self.start, Checkpoint):  # a partition that it lacks has been added since
            position: object = resume_at(held.cuts, *places_of(self.start).get(number, (0, 0)))
        else:
            position = self.start.get(number, "earliest") if isinstance(self.start, dict) else self.start
        if not isinstance(position, int):
            return (held.end, False) if position == "latest" else (held.start, True)
        if not held.start <= position <= held.end:
            raise out_of_range(self.topic, position, PositionRange(number, held.start, held.end))
        return position, False

    def checkpoint(self, route: Route, spans: dict[int, Span]) -> Checkpoint:
        """Where the read would begin."""
        places = {n: (self.first_position(n, span)[0], current_epoch(span.cuts)) for n, span in spans.items()}
        return checkpoint_of(route.topic.id, places)


def check_topic(checkpoint: Checkpoint, topic: Topic) -> None:
    if checkpoint.topic_id != topic.id:
        raise StaleCheckpoint(
            f"the checkpoint is of a topic with id {checkpoint.topic_id}, and {topic.name} has id {topic.id}:"
            " it has been made again or restored, or is another topic; drop the checkpoint, and read from earliest"
        )


def select(
    topic: str,
    partition: int | None = None,
    start: StartLike = "earliest",
    key: Data = None,
    last: int | None = None,
    limit: int | None = None,
    follow: bool = False,
    consistency: str = "linearizable",
) -> Selection:
    checked = place("start", start)
    if last is not None and checked != "earliest":
        raise ValueError("start and last both say where to begin; give one of them")
    return Selection(
        arguments.topic_name(topic),
        arguments.optional_number("partition", partition),
        checked,
        arguments.stream_key(key),
        arguments.optional_number("last", last),
        arguments.optional_number("limit", limit),
        bool(follow),
        arguments.consistency_of(consistency),
        create=bool(follow) and suits_new_topic(checked),
    )


def suits_new_topic(start: object) -> bool:
    """A read that goes on from a later position has read the topic before. If it is missing, it was deleted."""
    return not any(start.values()) if isinstance(start, dict) else isinstance(start, str | datetime) or start == 0


def place(name: str, value: StartLike) -> _Start:
    """Checks the argument of that name, which says where to begin."""
    if isinstance(value, str):
        if value not in ("earliest", "latest"):
            kinds = "'earliest', 'latest', a datetime, a position, a Checkpoint or {partition: position}"
            raise ValueError(f"{name} must be {kinds}, not {value!r}")
        return value
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise ValueError(f"{name} must say its time zone, such as with tzinfo=datetime.UTC; {value} does not")
        return value
    if isinstance(value, Checkpoint):
        return copy(value)  # the caller goes on advancing its own
    if isinstance(value, Mapping):
        return {arguments.number("partition", n): arguments.number("a position", at) for n, at in value.items()}
    return arguments.number("a position to start from", value)


def out_of_range(topic: str, position: int, held: PositionRange) -> PositionOutOfRange:
    what = f"position {position} of {topic}/{held.partition}"
    if position > held.end:
        message = f"{what} is past the end: the next record gets position {held.end}; read from there, or from latest"
    else:
        kept = f"{held.start}-{held.end - 1}" if held.end > held.start else f"nothing before {held.start}"
        message = f"{what} is gone: retention keeps {kept}; read from earliest"
    return PositionOutOfRange(message, held.start, held.end)
