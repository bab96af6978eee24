"""What the catalog holds, and the commands that change it. Both are stored: new fields go last, with a default."""

from msgspec import Struct
from msgspec.structs import asdict

from ...partitions.raft.entries import Member
from ...protocol.cluster import Topic, TopicSettings
from ...protocol.ids import PartitionId


class _Stored(Struct, frozen=True, array_like=True):
    pass


class BrokerEntry(_Stored, frozen=True):
    id: int
    disk_id: str
    address: str
    priority: int
    listeners: dict[str, str] = {}  # where it serves other protocols, by their names


class Placement(_Stored, frozen=True):
    """Where a partition should be. Its leader moves the Raft group there, and then says so."""

    founders: tuple[Member, ...]  # the group's first configuration
    voters: tuple[Member, ...]  # in the order in which they should lead
    leaving: tuple[Member, ...] = ()  # kept until the move has finished
    version: int = 0  # counts moves
    moving: bool = False
    preferred: int | None = None
    sealed: bool = False

    @property
    def brokers(self) -> list[int]:
        return [voter.broker for voter in self.voters]

    def member_on(self, broker: int) -> Member | None:
        return next((member for member in self.voters + self.leaving if member.broker == broker), None)


class TopicEntry(_Stored, frozen=True):
    name: str
    id: str
    settings: TopicSettings
    placements: tuple[Placement, ...]
    deleting: bool = False  # the name stays taken until every partition is sealed

    def describe(self) -> Topic:
        return Topic(self.name, self.id, len(self.placements), len(self.placements[0].voters), **asdict(self.settings))

    def partitions(self) -> list[tuple[PartitionId, Placement]]:
        return [(PartitionId(self.id, number), placement) for number, placement in enumerate(self.placements)]


class RegisterBroker(_Stored, frozen=True, tag=1):
    broker: BrokerEntry
    only_if_new: bool = False  # the entry is hearsay


class AddTopic(_Stored, frozen=True, tag=2):
    name: str
    id: str
    partitions: int
    replicas: int | None
    settings: TopicSettings
    alive: list[int]  # as the controller saw the brokers


class ChangeSettings(_Stored, frozen=True, tag=3):
    """None leaves a setting as it is, and 0 turns a retention off."""

    topic_id: str
    retention_ms: int | None
    retention_bytes: int | None
    segment_bytes: int | None
    partitions: int | None = None
    replicas: int | None = None


class BeginDelete(_Stored, frozen=True, tag=4):
    topic_id: str


class NoteSealed(_Stored, frozen=True, tag=5):
    topic_id: str
    numbers: list[int]


class PreferLeader(_Stored, frozen=True, tag=6):
    partition: PartitionId
    broker: int


class BeginMove(_Stored, frozen=True, tag=7):
    partition: PartitionId
    brokers: list[int]


class NoteMoved(_Stored, frozen=True, tag=8):
    partition: PartitionId
    version: int


# What brokers report of their own accord, again and again until the catalog shows it.
Report = RegisterBroker | NoteSealed | NoteMoved
Command = Report | AddTopic | ChangeSettings | BeginDelete | PreferLeader | BeginMove
