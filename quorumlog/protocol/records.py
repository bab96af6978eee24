"""What users append and what they read back."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import astuple

Data = bytes | str | None
Headers = tuple[tuple[str, bytes | None], ...]


class Event(Struct, frozen=True):
    """A record to append. Text is sent as UTF-8; `timestamp` is in milliseconds and defaults to now."""

    value: Data
    key: Data = None
    headers: Iterable[tuple[str, Data]] = ()
    timestamp: int | None = None


class Record(Struct, frozen=True, gc=False):
    """A record in the log. `timestamp` is the producer's, in milliseconds.

    A position is given to another record when a topic is made again, restored or recovered by force. That record then
    has another `incarnation`. Comparison leaves this out, so that a restored record equals its original.
    """

    topic: str
    partition: int
    position: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers
    incarnation: str = ""

    def __eq__(self, other: object) -> bool:
        return astuple(self)[:-1] == astuple(other)[:-1] if isinstance(other, Record) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(astuple(self)[:-1])


class Ack(Struct, frozen=True, gc=False):
    """`count` records are durable from `position` on. A batch that was skipped or a `duplicate` has no position."""

    partition: int
    position: int | None
    count: int
    duplicate: bool = False  # its source had already written that sequence
