"""What a leader knows of each follower apart from its log: whether it is there, and what it has answered."""

import math

from .context import RaftContext
from .entries import Member
from .messages import Heartbeat, HeartbeatReply


class FollowerContact:
    def __init__(self, context: RaftContext, follower: Member, last_round: int) -> None:
        self.follower = follower
        self.quiesced = False  # the follower has accepted a vouch that still stands
        self.willing = False  # to take over, as of its latest reply
        self.disk_stalled = False
        self.doubted_round = last_round  # it may have lost its disk, unless it has answered a later one
        self.answered_round = 0
        self.lease_start_s = -math.inf  # when we sent the newest heartbeat that it has answered
        self.announced_commit_index = 0
        self._context = context
        self._heard_at_s = context.now_s
        self._last_void_round = last_round  # answers up to this round are from before the vouch last ended

    @property
    def reachable(self) -> bool:
        return self.follower.broker not in self._context.unreachable

    @property
    def present(self) -> bool:
        """Heard from within an election timeout, if only through its broker."""
        return self.quiesced or self._context.now_s - self._heard_at_s < self._context.settings.election_timeout_s

    @property
    def in_doubt(self) -> bool:
        return self.answered_round <= self.doubted_round

    def heard(self) -> None:
        self._heard_at_s = self._context.now_s

    def send_heartbeat(self, heartbeat_round: int, match_index: int) -> None:
        context = self._context
        self.announced_commit_index = commit_index = min(context.log.commit_index, match_index)
        heartbeat = Heartbeat(context.term, commit_index, heartbeat_round, context.now_s, context.settings.quiescence)
        context.send(self.follower, heartbeat)

    def on_reply(self, reply: HeartbeatReply) -> None:
        self.answered_round = max(self.answered_round, reply.round)
        self.lease_start_s = max(self.lease_start_s, reply.sent_at_s)
        self.disk_stalled = reply.disk_stalled
        if reply.round > self._last_void_round:
            self.quiesced = self._context.settings.quiescence
            self.willing = reply.willing

    def unquiesce(self, last_round: int, heard_at_s: float) -> None:
        if self.quiesced:
            self._heard_at_s = max(self._heard_at_s, heard_at_s)
        self.quiesced = self.willing = False
        self._last_void_round = self.doubted_round = last_round
