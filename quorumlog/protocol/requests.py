"""What a client asks of a broker. Each request travels in a `Call` and gets exactly one reply, unless cancelled.

A request's fields go by position, and new ones are only ever added at the end, with a default.
"""

from enum import IntEnum, StrEnum
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.msgpack import Decoder

from .cluster import TopicSettings
from .groups import Name, Offer, SavedPosition, Share
from .ids import PartitionId, TopicId
from .limits import MAX_GROUP_MEMBERS, MAX_MEMBER_TIMEOUT_MS, MAX_STREAM_KEY_BYTES, Count
from .restoring import MAX_STEP_SOURCES, SourceName, Step

StreamKey = Annotated[bytes, Meta(max_length=MAX_STREAM_KEY_BYTES)]
_Timeout = Annotated[int, Meta(ge=1, le=MAX_MEMBER_TIMEOUT_MS)]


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
    as_stored: bool = False  # otherwise Kafka's batches are turned into native ones
    epoch: Count | None = None  # in which `position` was reached. If that has ended, the reply has only the cuts.


class Locate(_Request, tag=4):
    """Answered by Routes. `fresh` asks the catalog's quorum; a name that is not known is always asked that way."""

    topic: str
    fresh: bool = False
    create: bool = False  # the caller is about to use it, so a broker that makes topics on first use should
    unless_deleted: bool = False  # with `create`: a name whose topic was deleted is answered with TOPIC_DELETED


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
    """Answered by Topics, with one. None leaves a setting as it is, and 0 turns a retention off.

    `partitions` can only grow. After a change of `replicas`, the answer does not wait for them to move.
    """

    topic_id: TopicId
    retention_ms: int | None = None
    retention_bytes: int | None = None
    segment_bytes: int | None = None
    partitions: int | None = None
    replicas: int | None = None
    force: bool = False  # add partitions even if the topic has sources, or a group lags


class CheckAdmin(_Request, tag=42):
    """Answered by Done if the caller may make and change a topic of this name. Only a broker knows its rights."""

    topic: str


class TransferLeader(_Request, tag=10):
    """Answered by Done, once the broker is the partition's preferred leader; `Locate` shows when it has taken over."""

    partition: PartitionId
    broker: int


class MoveReplicas(_Request, tag=11):
    """Answered by Done, once the partition's replicas are on exactly these brokers."""

    partition: PartitionId
    brokers: list[int]


class Cancel(_Request, tag=12):
    """Sent under the id of a request that is standing, which then gets no reply."""


class JoinGroup(_Request, tag=13):
    """Answered by Joined, once every member has joined. The member draws its own id, so a retry is recognised.

    `generation` is the last that it was told of. If that is the group's present one, the join asks for a new one.
    A new member says 0. One that the group has dropped is refused, and begins again under a new id.
    A member is dropped after `session_ms` without a request, or if it has not joined `rebalance_ms` into a rebalance.
    """

    group: str
    member: Annotated[str, Meta(min_length=1, max_length=255)]
    generation: int | None  # None for a Kafka client's later joins, which do not say
    kind: Name  # members of different kinds cannot share a group
    offers: Annotated[list[Offer], Meta(max_length=16)]  # the preferred first
    session_ms: _Timeout
    rebalance_ms: _Timeout
    client: Name = ""


class SyncGroup(_Request, tag=14):
    """Answered by Assigned, once the `shares` that the group's leader sends have committed. Others send none."""

    group: str
    member: Name
    generation: int
    shares: Annotated[list[Share], Meta(max_length=MAX_GROUP_MEMBERS)] = []


class GroupHeartbeat(_Request, tag=15):
    """Answered by Done after `wait_ms` or half the session, or by REBALANCING as soon as the member must join again."""

    group: str
    member: Name
    generation: int
    wait_ms: Count = 0


class LeaveGroup(_Request, tag=16):
    """Answered by Done."""

    group: str
    member: Name


class CommitPositions(_Request, tag=17):
    """Answered by Done. Without a `member`, the group must have none. Without `rewind`, no position goes back."""

    group: str
    member: Name
    generation: int
    positions: list[SavedPosition]
    rewind: bool = False


class DescribeGroup(_Request, tag=18):
    """Answered by Groups, with that one or none."""

    group: str


class ListGroups(_Request, tag=19):
    """Answered by Groups, without their members and positions."""


class DeleteGroup(_Request, tag=20):
    """Answered by Done, also if there is no such group."""

    group: str


class Summarize(_Request, tag=33):
    """Answered by Summary, under a quorum. `skip` is how many of the partition's sources the caller has already."""

    partition: PartitionId
    skip: Count = 0


class ListSources(_Request, tag=60):
    """Answered like Summarize, and needs only the right to read the topic."""

    partition: PartitionId
    skip: Count = 0


class ForgetSources(_Request, tag=61):
    """Answered by Forgotten."""

    partition: PartitionId
    names: Annotated[list[SourceName], Meta(max_length=MAX_STEP_SOURCES)]


class Restore(_Request, tag=34):
    """Answered by Done. `origin` names the saved records, and a partition takes steps from one origin only."""

    partition: PartitionId
    origin: Annotated[str, Meta(min_length=1, max_length=64)]
    step: Step


class IndexStep(IntEnum):
    """Of a check of a replica's index of keys against its log."""

    FIRST = 1
    NEXT = 2


class GetDigests(_Request, tag=37):
    """Answered by Digests of that broker's replica, whichever broker is asked."""

    partition: PartitionId
    broker: int
    first_index: Count
    last_index: Count
    index_step: IndexStep | None = None  # in place of any hashes


class Rebalance(_Request, tag=21):
    """Answered by Moves, once they are in the catalog. It evens out replicas and leaders among the live brokers."""

    dry_run: bool = False


class RemoveBroker(_Request, tag=22):
    """Answered by Moves, once the removal has begun. The broker is out when `ListMoves` no longer names it."""

    broker: int
    dry_run: bool = False


class ListMoves(_Request, tag=23):
    """Answered by Moves."""


class CancelMoves(_Request, tag=24):
    """Answered by Moves, with those that now go back. It ends every removal too."""


class ForceRecover(_Request, tag=25):
    """Answered by Losses if more would be given up than it names, and by Done once nothing is left to recover."""

    brokers: list[int] = []
    partitions: list[str] = []  # as `label_of` names them


class GetLayout(_Request, tag=41):
    """Answered by Layout, as far as this broker knows and with no quorum. None asks for every topic."""

    topics: list[str] | None


PartitionRequest = Append | Fetch | Positions | Summarize | Restore | ListSources | ForgetSources
GroupRequest = (
    JoinGroup | SyncGroup | GroupHeartbeat | LeaveGroup | CommitPositions | DescribeGroup | ListGroups | DeleteGroup
)

Request = (
    Append
    | Positions
    | Fetch
    | Locate
    | CreateTopic
    | DeleteTopic
    | ListTopics
    | GetStatus
    | GetLayout
    | AlterTopic
    | CheckAdmin
    | TransferLeader
    | MoveReplicas
    | Summarize
    | ListSources
    | ForgetSources
    | Restore
    | GetDigests
    | Rebalance
    | RemoveBroker
    | ListMoves
    | CancelMoves
    | ForceRecover
    | Cancel
    | GroupRequest
)


class Call(Struct, array_like=True):
    id: Count
    request: Request


CALLS = Decoder(Call)
