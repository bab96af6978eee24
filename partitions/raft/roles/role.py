"""What the core asks of a role. Every event is ignored unless the role says otherwise."""

import math
from enum import Enum, auto

from quorumlog.partitions.raft.context import RaftContext
from quorumlog.partitions.raft.effects import ReadFailed
from quorumlog.partitions.raft.entries import Member
from quorumlog.partitions.raft.messages import Message


class Become(Enum):
    """A role returns one of these to ask the core for a change of role."""

    FOLLOWER = auto()
    PRE_CANDIDATE = auto()
    CANDIDATE = auto()
    TRANSFER_CANDIDATE = auto()  # the leader has sent TimeoutNow
    LEADER = auto()


class Role:
    """The base of all roles. It holds no protocol logic, only the defaults."""

    leader: Member | None = None
    awaits_turn = False  # it would set off an election, and the host has too many under way

    def __init__(self, context: RaftContext) -> None:
        self.context = context

    @property
    def deadline_s(self) -> float:
        """When `act` must next be called, if nothing else happens first."""
        return math.inf

    @property
    def has_live_leader(self) -> bool:
        """Whether a leader is believed to be alive. While one is, this replica refuses votes and pre-votes."""
        return self.context.now_s < self.context.live_leader_until_s

    def receive(self, sender: Member, message: Message) -> Become | None:
        """Handle a message of the current term, or the grant of a pre-vote."""
        return None

    def act(self) -> Become | None:
        """Called after each batch of events: do what they, the disk and the clock now call for."""
        return None

    def read(self, read_id: int, lease: bool) -> None:
        self.context.emit(ReadFailed(read_id))

    def on_vote_requested(self, candidate: Member) -> None:
        """The candidate has asked for a vote or pre-vote, in whatever term."""

    def on_granted(self, candidate: Member, pre_vote: bool) -> Become | None:
        """This replica has given its vote or pre-vote."""
        return None

    def on_peer_lost(self, broker: int, heard_at_s: float) -> None:
        """The link to the broker is down. It was last heard from at `heard_at_s`."""

    def on_peer_dead(self, broker: int) -> None:
        """The broker refuses connections, so its process is most likely gone."""

    def on_peer_returned(self, broker: int) -> None:
        """The link to the broker is up again."""

    def leave(self) -> None:
        """The role is ending. `context.term` is still the term that it served in."""
