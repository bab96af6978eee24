"""What users append and what they read back."""

from collections.abc import Iterable

from msgspec import Struct

Data = bytes | str | None
Headers = tuple[tuple[str, bytes | None], ...]


class Event(Struct, frozen=True):
    """A record to append. Text is sent as UTF-8; `timestamp` is in milliseconds and defaults to now."""

    value: Data
    key: Data = None
    headers: Iterable[tuple[str, Data]] = ()
    timestamp: int | None = None


class Record(Struct, frozen=True, gc=False):
    """A record in the log. `timestamp` is the producer's, in milliseconds."""

    topic: str
    partition: int
    position: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers


class Ack(Struct, frozen=True, gc=False):
    """`count` records are durable from `position` on. A batch that was skipped or a `duplicate` has no position."""

    partition: int
    position: int | None
    count: int
    duplicate: bool = False  # its source had already written that sequence
