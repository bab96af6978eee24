"""What the core asks of a role. Every event is ignored unless the role says otherwise."""

import math
from enum import Enum, auto

from quorumlog.partitions.raft.context import RaftContext
from quorumlog.partitions.raft.effects import ReadFailed
from quorumlog.partitions.raft.entries import Member
from quorumlog.partitions.raft.messages import Message


class Become(Enum):
    FOLLOWER = auto()
    PRE_CANDIDATE = auto()
    CANDIDATE = auto()
    TRANSFER_CANDIDATE = auto()
    LEADER = auto()


class Role:
    leader: Member | None = None

    def __init__(self, context: RaftContext) -> None:
        self.context = context

    @property
    def deadline_s(self) -> float:
        """When `act` must next be called, if nothing else happens first."""
        return math.inf

    @property
    def has_live_leader(self) -> bool:
        """Whether a leader is believed to be alive, so that rivals get no support."""
        return self.context.now_s < self.context.live_leader_until_s

    def receive(self, sender: Member, message: Message) -> Become | None:
        """A message of the current term, or the grant of a pre-vote."""
        return None

    def act(self) -> Become | None:
        """Called after each run of events: do what they, the disk and the clock now call for."""
        return None

    def read(self, read_id: int, lease: bool) -> None:
        self.context.emit(ReadFailed(read_id))

    def on_vote_requested(self, candidate: Member) -> None:
        """The candidate has asked for a vote or pre-vote, in whatever term."""

    def on_granted(self, candidate: Member, pre_vote: bool) -> Become | None:
        """This replica has given its vote or pre-vote."""
        return None

    def on_peer_lost(self, broker: int, heard_at_s: float) -> None:
        pass

    def on_peer_dead(self, broker: int) -> None:
        pass

    def on_peer_returned(self, broker: int) -> None:
        pass

    def leave(self) -> None:
        """The role is ending. The term is still the one that it served in."""
