"""The follower: takes entries from the leader, acknowledges what is on its disk, and stands when the leader is gone."""

import math

from quorumlog.partitions.raft.context import RaftContext
from quorumlog.partitions.raft.election import can_take_over, election_timeout_s, may_campaign, stagger_s
from quorumlog.partitions.raft.entries import Member
from quorumlog.partitions.raft.log import LostEntries
from quorumlog.partitions.raft.messages import (
    FROM_LEADER,
    AppendAccepted,
    AppendEntries,
    AppendRefused,
    Heartbeat,
    HeartbeatReply,
    InstallSnapshot,
    Message,
    ReadIndexReply,
    SnapshotProgress,
    TimeoutNow,
    Unquiesce,
)
from quorumlog.partitions.raft.reads import FollowerReads
from quorumlog.partitions.raft.snapshots import IncomingSnapshot

from .role import Become, Role


class FollowerRole(Role):
    """One instance serves one term, so nothing that it knows of one leader's log can be credited to another."""

    def __init__(self, context: RaftContext) -> None:
        super().__init__(context)
        self._timeout_s = election_timeout_s(context)
        self._campaign_at_s = context.now_s + self._timeout_s
        self._hurried = False  # the wait to stand has been cut short
        self._quiesced = False
        self._declined = False  # to take over, in the latest reply to a heartbeat
        self._match_index = 0  # how far this log is known to agree with the leader's
        self._leader_commit_index = 0
        self._acknowledged_index = 0
        self._snapshot = IncomingSnapshot()
        self._reads = FollowerReads(context)

    @property
    def deadline_s(self) -> float:
        return min(math.inf if self._quiesced else self._campaign_at_s, self._reads.deadline_s)

    @property
    def has_live_leader(self) -> bool:
        return self._quiesced or super().has_live_leader

    def receive(self, sender: Member, message: Message) -> Become | None:
        context = self.context
        if type(message) in FROM_LEADER:
            assert self.leader in (None, sender), f"two leaders in term {context.term}"
            self.leader = sender
            self._heard_leader(context.now_s)
        match message:
            case AppendEntries():
                self._on_append(sender, message)
            case Heartbeat():
                self._on_heartbeat(sender, message)
            case InstallSnapshot():
                self._on_snapshot_chunk(sender, message)
            case ReadIndexReply():
                self._learn_commit(message.index)
                self._reads.on_reply(message)
            case TimeoutNow() if context.log.configuration.is_voter(context.me) and can_take_over(context):
                return Become.TRANSFER_CANDIDATE
            case Unquiesce() if sender == self.leader:
                self._unquiesce(context.now_s)
                self._lose_leader(sender)
        return None

    def act(self) -> Become | None:
        context = self.context
        self._acknowledge()
        context.log.evict(keep_bytes=0)
        if self._reads:
            self._reads.settle()
        if self._declined and self._quiesced and self.leader is not None and can_take_over(context):
            self._declined = False
            context.unquiesce(self.leader)  # a sleeping leader would never ask again
        if self._quiesced or context.now_s < self._campaign_at_s:
            return None
        if may_campaign(context) and context.willing_to_lead:
            return Become.PRE_CANDIDATE
        self.leader = None
        self._campaign_at_s = context.now_s + self._timeout_s if may_campaign(context) else math.inf
        return None

    def read(self, read_id: int, lease: bool) -> None:
        if self.leader is None or self.leader.broker in self.context.unreachable:
            super().read(read_id, lease)
        else:
            self._reads.ask(self.leader, read_id, lease)

    def on_granted(self, candidate: Member, pre_vote: bool) -> None:
        # A pre-vote only ends the hurry. If each one renewed the wait, a replica that cannot hear would stall us all.
        if not pre_vote or self._hurried:
            self._campaign_at_s, self._hurried = self.context.now_s + self._timeout_s, False

    def on_peer_lost(self, broker: int, heard_at_s: float) -> None:
        if self.leader is not None and self.leader.broker == broker:
            self._unquiesce(heard_at_s)

    def on_peer_dead(self, broker: int) -> None:
        if self.leader is not None and self.leader.broker == broker:
            self._lose_leader(self.leader)

    def leave(self) -> None:
        self._reads.settle(giving_up=True)
        if self._quiesced and self.leader is not None:
            self.context.unquiesce(self.leader)

    def _on_append(self, leader: Member, append: AppendEntries) -> None:
        log = self.context.log
        # What has committed here is in every later leader's log, even if it has been compacted out of ours.
        self._check_committed(append.previous_index, append.previous_term)
        if append.previous_index > log.commit_index and log.term_at(append.previous_index) != append.previous_term:
            hint_index = max(log.last_possible_match(append.previous_index - 1, append.previous_term), log.commit_index)
            hint_term = log.term_at(hint_index)
            assert hint_term is not None
            self.context.send(leader, AppendRefused(self.context.term, append.previous_index, hint_index, hint_term))
            return
        # Cut only at a real conflict: a late copy of an old append must not take back entries that came after it.
        for offset, entry in enumerate(append.entries):
            if entry.index <= log.commit_index:
                self._check_committed(entry.index, entry.term)
            elif log.term_at(entry.index) != entry.term:
                if entry.index <= log.last_index:
                    log.truncate(entry.index)
                log.append(append.entries[offset:])
                break
        self._matched(append.previous_index + len(append.entries))
        self._learn_commit(append.commit_index)

    def _on_heartbeat(self, leader: Member, heartbeat: Heartbeat) -> None:
        context = self.context
        self._quiesced = heartbeat.quiesce
        if heartbeat.commit_index > (last_index := context.log.last_index):
            raise LostEntries(f"it acknowledged index {heartbeat.commit_index}, and its log ends at index {last_index}")
        context.log.commit(heartbeat.commit_index)
        self._declined = not can_take_over(context)
        echo = heartbeat.round, heartbeat.sent_at_s
        context.send(leader, HeartbeatReply(context.term, *echo, not self._declined, context.disk_stalled))

    def _on_snapshot_chunk(self, leader: Member, chunk: InstallSnapshot) -> None:
        log = self.context.log
        self._check_committed(chunk.last_index, chunk.last_term)
        if chunk.last_index > log.commit_index and log.term_at(chunk.last_index) != chunk.last_term:
            snapshot = self._snapshot.add(chunk)
            if snapshot is None:
                progress = SnapshotProgress(self.context.term, chunk.last_index, self._snapshot.received_bytes)
                self.context.send(leader, progress)
                return
            log.replace(snapshot)
        self._matched(chunk.last_index)
        self._learn_commit(chunk.last_index)

    def _check_committed(self, index: int, leader_term: int) -> None:
        """The term at the log's start is left out: recovery may have had to guess it."""
        log = self.context.log
        if log.start_index < index <= log.commit_index and log.term_at(index) != leader_term:
            raise LostEntries(
                f"its leader was elected without the committed entry at index {index},"
                " so this copy may be the last of some acknowledged records, and is set aside"
            )

    def _matched(self, index: int) -> None:
        """The leader awaits an answer. It gets one now if the disk allows, and otherwise when the write finishes."""
        log = self.context.log
        self._match_index = max(self._match_index, index, log.commit_index)
        if log.durable_index >= index:
            self._acknowledged_index = -1

    def _learn_commit(self, index: int) -> None:
        # Past the match index may lie a stale tail from another leader, which must not be applied.
        self._leader_commit_index = max(self._leader_commit_index, index)
        self.context.log.commit(min(self._leader_commit_index, self._match_index))

    def _acknowledge(self) -> None:
        index = min(self._match_index, self.context.log.durable_index)
        if index > self._acknowledged_index and self.leader is not None:
            self._acknowledged_index = index
            self.context.send(self.leader, AppendAccepted(self.context.term, index))

    def _heard_leader(self, at_s: float) -> None:
        context = self.context
        self._campaign_at_s = at_s + self._timeout_s
        context.live_leader_until_s = at_s + context.settings.election_timeout_s

    def _unquiesce(self, heard_at_s: float) -> None:
        if self._quiesced:
            self._quiesced = False
            context = self.context
            self._heard_leader(max(heard_at_s, context.live_leader_until_s - context.settings.election_timeout_s))

    def _lose_leader(self, leader: Member) -> None:
        """The leader has said that it is gone, or its broker is dead, so there is no need to wait out the timeout."""
        context = self.context
        self.leader = None
        self._quiesced = False
        self._reads.settle(giving_up=True)
        if not context.settings.leases:  # a lease rests on the wait, and a refused connection proves nothing
            context.live_leader_until_s = -math.inf
            self._campaign_at_s, self._hurried = context.now_s + stagger_s(context, leader), True
