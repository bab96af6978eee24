"""What the replicas of one group say to each other. Fields go by position; new ones go at the end, with a default."""

from msgspec import Struct

from .entries import Entry


class _Message(Struct, frozen=True, array_like=True):
    term: int


class RequestVote(_Message, frozen=True, tag=1):
    """A pre-vote asks about the term that the sender would stand in, and changes nothing at either end."""

    last_index: int
    last_term: int
    pre_vote: bool = False
    transfer: bool = False  # the leader told the sender to stand, so loyalty to that leader is no reason to refuse


class VoteReply(_Message, frozen=True, tag=2):
    """A grant carries the term that was asked for; a refusal, the voter's own."""

    granted: bool
    pre_vote: bool = False


class AppendEntries(_Message, frozen=True, tag=3):
    previous_index: int
    previous_term: int
    entries: list[Entry]
    commit_index: int


class AppendAccepted(_Message, frozen=True, tag=4):
    """The follower's disk holds the leader's log up to `match_index`."""

    match_index: int


class AppendRefused(_Message, frozen=True, tag=5):
    """The logs differ at `previous_index`. The hint is the follower's last entry at which they could still agree."""

    previous_index: int
    hint_index: int
    hint_term: int


class Heartbeat(_Message, frozen=True, tag=6):
    """It has no log check, so `commit_index` is never past what this follower has acknowledged.

    With `vouch`, the leader promises to send Unquiesce when it stops leading. Until then, or until the link between
    the two brokers is lost, both ends take the brokers' own heartbeats for this group's.
    """

    commit_index: int
    round: int
    sent_at_s: float  # on the leader's clock, and only ever echoed
    quiesce: bool = False


class HeartbeatReply(_Message, frozen=True, tag=7):
    round: int
    sent_at_s: float
    willing: bool = True  # to take over as leader
    disk_stalled: bool = False


class Unquiesce(_Message, frozen=True, tag=8):
    """From either end: the link between the brokers no longer speaks for the sender."""


class InstallSnapshot(_Message, frozen=True, tag=9):
    """One chunk of an encoded snapshot. The last is answered with AppendAccepted, once the snapshot is on disk."""

    last_index: int
    last_term: int
    total_bytes: int
    checksum: int
    offset: int
    data: bytes


class SnapshotProgress(_Message, frozen=True, tag=10):
    last_index: int
    received_bytes: int


class TimeoutNow(_Message, frozen=True, tag=11):
    """The leader is handing over, and the receiver has its whole log."""


class ReadIndexRequest(_Message, frozen=True, tag=12):
    nonce: int
    lease: bool = False


class ReadIndexReply(_Message, frozen=True, tag=13):
    nonce: int
    index: int


class StaleTerm(_Message, frozen=True, tag=14):
    """The refusal of a request from an earlier term."""


Message = (
    RequestVote
    | VoteReply
    | AppendEntries
    | AppendAccepted
    | AppendRefused
    | Heartbeat
    | HeartbeatReply
    | Unquiesce
    | InstallSnapshot
    | SnapshotProgress
    | TimeoutNow
    | ReadIndexRequest
    | ReadIndexReply
    | StaleTerm
)

FROM_LEADER = frozenset({AppendEntries, Heartbeat, InstallSnapshot, TimeoutNow, ReadIndexReply})
REPLIES = frozenset({VoteReply, AppendAccepted, AppendRefused, HeartbeatReply, SnapshotProgress, StaleTerm})

# These may be dropped under load. A host that vouches delivers all others in order, or reports the peer lost.
BULK = frozenset({AppendEntries, InstallSnapshot})
