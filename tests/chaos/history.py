"""What the clients asked and were told, and what the partitions held in the end."""

from enum import StrEnum

from msgspec import Struct

ALIEN = -1  # stands for a value that no client wrote


class Kind(StrEnum):
    APPEND = "append"  # one batch
    CONDITIONAL = "conditional append"
    PRODUCE = "produce"  # records through a producer, which promises their order and no more
    READ = "linearizable read"  # of the newest records
    SCAN = "other read"  # of old records, of one broker's own copy, or following


class Outcome(StrEnum):
    OK = "ok"
    CONFLICT = "conflict"
    REFUSED = "refused"
    UNKNOWN = "unknown"
    ERROR = "error"  # one that no fault excuses


class Place(Struct, frozen=True):
    """A partition, or with `key`, one key's records in it."""

    topic: str
    partition: int
    key: str | None = None

    @property
    def whole(self):
        return Place(self.topic, self.partition)

    def __str__(self):
        return f"{self.topic}/{self.partition}" + (f" key {self.key}" if self.key else "")


class Operation(Struct, omit_defaults=True):
    """Every value is a number that is written by one operation only."""

    kind: Kind
    place: Place
    call_ns: int = 0
    return_ns: int = 0
    outcome: Outcome = Outcome.UNKNOWN
    values: list[int] = []  # written or read
    positions: list[int] = []  # of the values, where the client was told
    expected: int | None = None  # a position, or a key's version
    actual: int | None = None
    last: int = 0  # how many records a linearizable read asked for
    client: int = 0
    error: str = ""

    @property
    def writes(self):
        return self.kind in (Kind.APPEND, Kind.CONDITIONAL, Kind.PRODUCE)


class Stored(Struct, array_like=True, gc=False):
    position: int
    value: int
    key: str | None = None


class Contents(Struct):
    """A partition after the run. Only a topic with retention may have lost what is before `start`."""

    place: Place
    records: list[Stored]
    start: int = 0


def bytes_of(value):
    """Lengths differ, and every byte follows from the number, so that a changed one shows."""
    return b"%d " % value * (1 + value % 16)


def value_of(data):
    number = data.partition(b" ")[0]
    return int(number) if number.isdigit() and bytes_of(int(number)) == data else ALIEN
