"""The times and bounds of one Raft group."""

import math

from msgspec import Struct

from quorumlog.protocol.limits import KIB, MIB


class RaftSettings(Struct, frozen=True):
    election_timeout_s: float = 1.0  # the shortest; each wait is drawn from up to twice this
    heartbeat_interval_s: float = 0.1
    leases: bool = False
    quiescence: bool = True  # the host reports lost peers, so an idle group needs no heartbeats of its own
    announce_commits: bool = False  # tell followers of each commit at once, not with the next append or heartbeat

    max_append_bytes: int = 1 * MIB  # of one message, which may pass it by one entry
    max_in_flight_bytes: int = 4 * MIB  # sent to one follower and not yet acknowledged
    max_backlog_bytes: int = 8 * MIB  # in the leader's log and not yet both committed and on its disk
    recent_cache_bytes: int = 256 * KIB  # a busy leader keeps this much in memory for readers of the tail
    max_cache_bytes: int = 16 * MIB  # and this much for a follower that is behind
    snapshot_chunk_bytes: int = 256 * KIB

    @property
    def lease_s(self) -> float:
        """Followers refuse votes for one timeout by their clocks, which may run up to a quarter faster than ours."""
        return 0.8 * self.election_timeout_s

    @property
    def stall_s(self) -> float:
        """A replica whose write has taken this long neither leads nor campaigns."""
        return 5 * self.election_timeout_s

    @property
    def pin_s(self) -> float:
        """How long a follower that was sent a snapshot may hold up compaction."""
        return 30 * self.election_timeout_s

    def tick_after(self, time_s: float) -> float:
        """The next multiple of the heartbeat interval. Groups whose timers fall together share wake-ups and sends."""
        return (math.floor(time_s / self.heartbeat_interval_s + 1e-6) + 1) * self.heartbeat_interval_s
