"""What a client asks of a broker. Each request travels in a `Call` and gets exactly one reply, unless cancelled.

A request's fields go by position, and new ones are only ever added at the end, with a default.
"""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.msgpack import Decoder

from .cluster import TopicSettings
from .ids import PartitionId, TopicId
from .limits import MAX_STREAM_KEY_BYTES

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
StreamKey = Annotated[bytes, Meta(max_length=MAX_STREAM_KEY_BYTES)]


class Consistency(StrEnum):
    LINEARIZABLE = "linearizable"
    LEASE = "lease"
    LOCAL = "local"


class _Request(Struct, array_like=True):
    pass


class Append(_Request, tag=1):
    """Answered by Appended. `age_ms` is how long ago this batch was first sent."""

    partition: PartitionId
    batch: bytes
    age_ms: Count = 0


class Positions(_Request, tag=2):
    """Answered by Span. This is the only step of a read that needs a quorum: committed records never change.

    With `time_ms` it also finds the first record stamped at or after that; with `key`, the first of that key's `last`.
    """

    partition: PartitionId
    consistency: Consistency = Consistency.LINEARIZABLE
    time_ms: Count | None = None
    key: StreamKey | None = None
    last: Count = 0


class Fetch(_Request, tag=3):
    """Answered by Fetched, with whole batches from the one that holds `position`.

    Without `wait`, the reply has at least one batch if the replica has any, and may pass `max_bytes` by one entry.
    With it, the request stands until the position commits. That reply is pushed whether or not the client is reading,
    so it is small, and may have no batches at all; its `end` then says that there is something to fetch.

    With `key`, the batches hold only that key's records, and a reply to `wait` has none.
    """

    partition: PartitionId
    position: Count
    max_bytes: Count
    wait: bool = False
    consistency: Consistency = Consistency.LINEARIZABLE
    key: StreamKey | None = None


class Locate(_Request, tag=4):
    """Answered by Routes. `fresh` asks the catalog's quorum; a name that is not known is always asked that way."""

    topic: str
    fresh: bool = False
    create: bool = False  # the caller is about to use it, so a broker that makes topics on first use should


class CreateTopic(_Request, tag=5):
    """Answered by Topics, with one. The caller draws the id, which makes a retry recognisable."""

    name: str
    topic_id: TopicId
    partitions: int = 1
    replicas: int | None = None
    settings: TopicSettings = TopicSettings()


class DeleteTopic(_Request, tag=6):
    """Answered by Done, once the name is free."""

    topic_id: TopicId


class ListTopics(_Request, tag=7):
    """Answered by Topics."""


class GetStatus(_Request, tag=8):
    """Answered by Status, with or without a quorum."""


class AlterTopic(_Request, tag=9):
    """Answered by Topics, with one. None leaves a setting as it is, and 0 turns a retention off."""

    topic_id: TopicId
    retention_ms: int | None = None
    retention_bytes: int | None = None
    segment_bytes: int | None = None


class TransferLeader(_Request, tag=10):
    """Answered by Done, once the broker is the partition's preferred leader; `Locate` shows when it has taken over."""

    partition: PartitionId
    broker: int


class MoveReplicas(_Request, tag=11):
    """Answered by Done, once the partition's replicas are on exactly these brokers."""

    partition: PartitionId
    brokers: list[int]


class Cancel(_Request, tag=12):
    """Sent under the id of a standing Fetch, which then gets no reply."""


Request = (
    Append
    | Positions
    | Fetch
    | Locate
    | CreateTopic
    | DeleteTopic
    | ListTopics
    | GetStatus
    | AlterTopic
    | TransferLeader
    | MoveReplicas
    | Cancel
)


class Call(Struct, array_like=True):
    id: Count
    request: Request


CALLS = Decoder(Call)
