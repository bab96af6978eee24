"""What brokers say to each other, beside the messages of their Raft groups."""

from enum import IntEnum

from msgspec import Struct
from msgspec.msgpack import Decoder

from ...partitions.journal.metastore import Founder, Founding
from ...partitions.journal.patches import Offer, Wanted
from ...partitions.raft.messages import Message
from ...protocol.cluster import Problem
from ...protocol.handshake import Unwelcome
from ...protocol.ids import PartitionId
from ...protocol.replies import Digests
from ...protocol.requests import GetDigests
from ..catalog.model import Report


class Introduction(Struct, tag="founder"):
    """The hello of a broker that is in no cluster yet. It is answered by Acquaintance, and the connection closes."""

    receiver: int
    founders: list[int]


class Acquaintance(Struct, tag="acquaintance"):
    founder: Founder
    founding: Founding | None


ACQUAINTANCES: Decoder[Acquaintance | Unwelcome] = Decoder(Acquaintance | Unwelcome)


class Channel(IntEnum):
    KNOCK = 0  # only asks to be dialled
    CONTROL = 1
    DATA = 2


class PeerHello(Struct, tag="peer"):
    """Answered by Welcome. `session` is drawn at random, and pairs a data connection with its control connection."""

    cluster_id: str
    sender: int
    disk_id: str
    address: str
    receiver: int
    lease_timeout_ms: int | None  # the election timeout that leases rest on, if they are on
    channel: Channel = Channel.KNOCK
    session: int = 0


class ReplicaStatus(Struct, array_like=True):
    partition: PartitionId
    term: int
    leading: bool
    commit_index: int
    voters: list[int]
    learners: list[int]
    in_sync: list[int]
    start: int
    end: int


class _Frame(Struct, array_like=True):
    pass


class Beat(_Frame, tag=1):
    """The one heartbeat for every partition that two brokers share."""


class Addressed(_Frame, tag=2, gc=False):
    partition: PartitionId
    sender_incarnation: int
    receiver_incarnation: int
    message: Message


class Claim(_Frame, tag=3):
    """The sender leads the partition in this term, or with None no longer does. It ends with the session."""

    partition: PartitionId
    term: int | None


class ToController(_Frame, tag=4):
    report: Report


class StatusQuery(_Frame, tag=5):
    id: int


class StatusReply(_Frame, tag=6):
    id: int
    replicas: list[ReplicaStatus]
    problems: list[Problem]


class CopyQuery(_Frame, tag=14):
    """The sender's replica is damaged there."""

    id: int
    partition: PartitionId
    wanted: Wanted


class CopyReply(_Frame, tag=15):
    id: int
    answer: Offer | None


class DigestQuery(_Frame, tag=16):
    id: int
    request: GetDigests


class DigestReply(_Frame, tag=17):
    id: int
    answer: Digests


class ShortOfSpace(_Frame, tag=18):
    short: bool


_DiskFrame = CopyQuery | CopyReply | DigestQuery | DigestReply | ShortOfSpace
Frame = _DiskFrame | Beat | Addressed | Claim | ToController | StatusQuery | StatusReply

FRAMES: Decoder[Frame] = Decoder(Frame)
