"""A reader's place in a topic, which the reader saves for itself."""

import re
from collections.abc import Mapping

from .epochs import split_incarnation
from .records import Record

# The topic's id, and then `.PARTITION-POSITION` for each partition, with `-EPOCH` unless that is 0.
CHECKPOINT_PATTERN = r"[0-9a-f]{32}(\.[0-9]{1,4}-[0-9]{1,18}(-[0-9]{1,18})?)+"


class Checkpoint:
    """The next position to read in each partition of one topic. Pass it as a read's `start`.

    `str` gives text to save, and `Checkpoint(text)` reads that back. It names the topic's id, so it never passes for a
    place in another topic of the same name.
    """

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"a checkpoint is made from a str, not {type(text).__name__}")
        if not re.fullmatch(CHECKPOINT_PATTERN, text := text.strip()):
            raise ValueError(f"{text!r:.100} is not a checkpoint: expected what str(checkpoint) gave")
        self._topic_id, *parts = text.split(".")
        self._places: dict[int, tuple[int, int]] = {}  # by partition: the position, and the epoch that it is of
        for part in parts:
            partition, position, *epoch = map(int, part.split("-"))
            if partition in self._places:
                raise ValueError(f"the checkpoint names partition {partition} twice")
            self._places[partition] = position, epoch[0] if epoch else 0

    @property
    def topic_id(self) -> str:
        return self._topic_id

    @property
    def positions(self) -> dict[int, int]:
        """By partition."""
        return {partition: position for partition, (position, _) in sorted(self._places.items())}

    def advance(self, record: Record) -> None:
        """Move to just after this record, which has been handled, as have those before it on its partition."""
        topic_id, epoch = split_incarnation(record.incarnation)
        if topic_id != self._topic_id:
            raise ValueError(f"the record of {record.topic} is from topic {topic_id}, and not from {self._topic_id}")
        self._places[record.partition] = record.position + 1, epoch

    def __str__(self) -> str:
        places = sorted(self._places.items())
        return self._topic_id + "".join(f".{n}-{at}-{epoch}" if epoch else f".{n}-{at}" for n, (at, epoch) in places)

    def __repr__(self) -> str:
        return f"Checkpoint({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) if isinstance(other, Checkpoint) else NotImplemented

    def __copy__(self) -> "Checkpoint":
        return checkpoint_of(self._topic_id, self._places)


# These are functions and not methods, because `Checkpoint` is public and they are for Quorumlog's own use.


def checkpoint_of(topic_id: str, places: Mapping[int, tuple[int, int]]) -> Checkpoint:
    """`places` gives each partition's next position, and the epoch in which that position was reached."""
    made = Checkpoint.__new__(Checkpoint)
    made._topic_id, made._places = topic_id, dict(places)
    return made


def checkpoint_after(record: Record) -> Checkpoint:
    """A checkpoint just after this record, for its partition alone."""
    topic_id, epoch = split_incarnation(record.incarnation)
    return checkpoint_of(topic_id, {record.partition: (record.position + 1, epoch)})


def places_of(checkpoint: Checkpoint) -> Mapping[int, tuple[int, int]]:
    """The `places` that `checkpoint_of` takes."""
    return checkpoint._places
