"""The leader: appends entries, replicates them, commits what a majority has on disk, and resigns without a majority."""

import math

from quorumlog.partitions.raft.appender import LeaderAppender, Mode
from quorumlog.partitions.raft.context import RaftContext
from quorumlog.partitions.raft.entries import ApplicationEntry, Configuration, ConfigurationEntry, InitialEntry, Member
from quorumlog.partitions.raft.follower_contact import FollowerContact
from quorumlog.partitions.raft.membership import MembershipGoal, next_step, objection
from quorumlog.partitions.raft.messages import (
    AppendAccepted,
    AppendRefused,
    HeartbeatReply,
    Message,
    ReadIndexRequest,
    SnapshotProgress,
    TimeoutNow,
    Unquiesce,
)
from quorumlog.partitions.raft.reads import LeaderReads
from quorumlog.partitions.raft.step_down import is_held_up, must_step_down
from quorumlog.partitions.raft.transfer import LeadershipTransfer

from .role import Become, Role


class LeaderRole(Role):
    def __init__(self, context: RaftContext) -> None:
        super().__init__(context)
        self.leader = context.me
        self.appenders: dict[Member, LeaderAppender] = {}
        self.leadership_transfer = LeadershipTransfer(context)
        self.goal: MembershipGoal | None = None
        self._contacts: dict[Member, FollowerContact] = {}
        self._reads = LeaderReads(context)
        self._round = 0
        self._read_round = 0  # the latest that was started for reads, and so went to every follower
        self._beat_at_s = context.now_s
        self._initial_index = context.log.last_index + 1
        # As of the latest beat. A follower that has this much is keeping up.
        self._recent_commit_index = self._initial_index
        self._track_members()
        context.log.append([InitialEntry(self._initial_index, context.term)])

    @property
    def deadline_s(self) -> float:
        return min(self._beat_at_s, self.leadership_transfer.deadline_s, self.context.catch_up_at_s)

    @property
    def has_live_leader(self) -> bool:
        return True

    @property
    def established(self) -> bool:
        """Until its InitialEntry commits, a leader does not know how much of its log has."""
        return self.context.log.commit_index >= self._initial_index

    @property
    def accepts_proposals(self) -> bool:
        return (
            self.leadership_transfer.target is None
            and self.context.log.backlog_bytes < self.context.settings.max_backlog_bytes
        )

    # What the host calls.

    def propose(self, entry: ApplicationEntry) -> None:
        assert entry.term == self.context.term and self.accepts_proposals
        self.context.log.append([entry])

    def propose_configuration(self, configuration: Configuration) -> str | None:
        """Returns the reason if it is refused."""
        log = self.context.log
        if not self.established:  # a rival's change from an earlier term might otherwise still commit beside this one
            return "the leader has committed nothing in its term"
        if log.superseded_configuration is not None:
            return "the previous change has not committed"
        if reason := objection(log.configuration, configuration):
            return reason
        log.append([ConfigurationEntry(log.last_index + 1, self.context.term, configuration)])
        self._track_members()
        return None

    def transfer(self, target: Member) -> str | None:
        """Returns the reason if it is refused."""
        if target == self.context.me or target not in self.context.log.configuration.voters:
            return "leadership can only go to another voter"
        self.leadership_transfer.begin(target)
        self._send_heartbeats([target])  # the reply says if it has become unwilling
        return None

    def keeps_up(self, member: Member) -> bool:
        if member == self.context.me:
            return True
        contact, appender = self._contacts[member], self.appenders[member]
        level = appender.mode is Mode.PIPELINE and appender.match_index >= self._recent_commit_index
        return level and contact.reachable and contact.present

    def successor(self) -> Member | None:
        return self.leadership_transfer.choose(lambda voter: self._contacts[voter].willing and self.keeps_up(voter))

    # What the core calls.

    def receive(self, sender: Member, message: Message) -> None:
        contact = self._contacts.get(sender)
        if contact is None:
            return
        appender = self.appenders[sender]
        match message:
            case AppendAccepted():
                appender.on_accepted(message)
                contact.disk_stalled = False
            case AppendRefused():
                appender.on_refused(message)
            case SnapshotProgress():
                appender.on_snapshot_progress(message)
            case HeartbeatReply():
                contact.on_reply(message)
                appender.nudge()
                if sender == self.leadership_transfer.target and not message.willing:
                    self.leadership_transfer.abandon()
            case ReadIndexRequest():
                self.read(message.nonce, message.lease, sender)
            case Unquiesce():
                contact.unquiesce(self._round, self.context.now_s)
        contact.heard()

    def act(self) -> Become | None:
        context, log = self.context, self.context.log
        self._commit()
        if self.established and log.superseded_configuration is None:
            if not log.configuration.is_voter(context.me):
                return self._leave_group()
            if (self.goal or log.configuration.joint) and self.leadership_transfer.target is None:
                self._step_membership()
        if context.now_s >= self._beat_at_s:
            if must_step_down(context, self._contacts.values()):
                return Become.FOLLOWER
            if is_held_up(context, self._contacts.values(), self.appenders.values()):
                context.hung_reads.stand_back(context.now_s)
                return Become.FOLLOWER
            self._beat()
        self._serve_reads()
        self._advance_transfer()
        self._replicate()
        if self._beat_at_s == math.inf and not self._may_sleep():
            self._schedule_beat()
        return None

    def read(self, read_id: int, lease: bool, follower: Member | None = None) -> None:
        if lease and self._holds_lease():
            self._reads.answer(read_id, follower)
        else:
            self._reads.add(self._round + 1, read_id, follower)

    def on_vote_requested(self, candidate: Member) -> None:
        # It has stopped following, perhaps over a loss that only its end saw. Only a heartbeat will bring it back.
        if contact := self._contacts.get(candidate):
            contact.unquiesce(self._round, self.context.now_s)

    def on_peer_lost(self, broker: int, heard_at_s: float) -> None:
        for follower, contact in self._contacts.items():
            if follower.broker == broker:
                contact.unquiesce(self._round, heard_at_s)
                if follower == self.leadership_transfer.target:
                    self.leadership_transfer.abandon()

    def on_peer_returned(self, broker: int) -> None:
        returned = [follower for follower in self.appenders if follower.broker == broker]
        self._send_heartbeats(returned)
        for follower in returned:
            if self.appenders[follower].match_index < self.context.log.last_index:
                self.appenders[follower].probe()

    def leave(self) -> None:
        self._reads.fail()
        self.context.hung_reads.left_office(it.follower for it in self.appenders.values() if it.starved)
        if self.context.settings.quiescence:
            for follower in self._contacts:
                self.context.unquiesce(follower)

    # Replication and commit.

    def _commit(self) -> None:
        # Copies are counted only for entries of this term. An older one can be on a majority and still be replaced.
        log = self.context.log
        if log.commit_index < log.last_index:
            index = self.context.quorum_configuration.quorum_value(self._match_index)
            if index >= self._initial_index and index > log.commit_index:
                log.commit(index)

    def _match_index(self, member: Member) -> int:
        appender = self.appenders.get(member)
        return appender.match_index if appender else self.context.log.durable_index

    def _replicate(self) -> None:
        context, log = self.context, self.context.log
        needed_past, context.catch_up_at_s = log.last_index, math.inf
        for follower, appender in self.appenders.items():
            if follower.broker not in context.unreachable:
                appender.replicate()
                needed_past = min(needed_past, appender.next_index - 1)
        if context.settings.announce_commits and (owed := list(filter(self._owed_commit, self.appenders))):
            self._send_heartbeats(owed)
        if log.cached_bytes > context.settings.recent_cache_bytes:
            log.evict(context.settings.recent_cache_bytes, through_index=needed_past)
            log.evict(context.settings.max_cache_bytes)

    def _owed_commit(self, follower: Member) -> bool:
        contact, commit_index = self._contacts[follower], self.context.log.commit_index
        known_index = min(commit_index, self.appenders[follower].match_index)
        return contact.reachable and contact.announced_commit_index < known_index

    def _commits_without_stragglers(self) -> bool:
        return self.context.quorum_configuration.has_quorum(self.keeps_up)

    # Reads.

    def _serve_reads(self) -> None:
        if not self._reads:
            return
        if self._reads.newest_round > self._read_round:
            self._send_heartbeats(list(self._contacts))
            self._read_round = self._round
        if self.established:
            self._reads.confirm(self.context.quorum_configuration.quorum_value(self._answered_round))

    def _answered_round(self, member: Member) -> int:
        contact = self._contacts.get(member)
        return contact.answered_round if contact else self._round

    def _holds_lease(self) -> bool:
        context = self.context
        if not context.settings.leases or not self.established or self.leadership_transfer.ever_ordered:
            return False
        lease_start_s = context.quorum_configuration.quorum_value(
            lambda member: context.now_s if member == context.me else self._contacts[member].lease_start_s
        )
        return context.now_s < lease_start_s + context.settings.lease_s

    # Changes of members, and of leader.

    def _step_membership(self) -> None:
        if step := next_step(self.context.log.configuration, self.goal, self._is_fit_to_vote):
            if step.version > self.context.log.configuration.version:
                # A vouch can outlast its follower by a timeout, and a joint configuration cannot be taken back.
                for contact in self._contacts.values():
                    contact.doubted_round = self._round
                self._send_heartbeats(list(self._contacts))
            refusal = self.propose_configuration(step)
            assert refusal is None, refusal
        elif self.goal and self.goal.is_met_by(self.context.log.configuration):
            self.goal = None

    def _is_fit_to_vote(self, member: Member) -> bool:
        return self.keeps_up(member) and (member == self.context.me or not self._contacts[member].in_doubt)

    def _track_members(self) -> None:
        context = self.context
        followers = [member for member in context.log.configuration.members if member != context.me]
        for follower in [follower for follower in self.appenders if follower not in followers]:
            del self.appenders[follower], self._contacts[follower]
            if context.settings.quiescence:
                context.unquiesce(follower)
        for follower in followers:
            if follower not in self.appenders:
                self.appenders[follower] = LeaderAppender(
                    context,
                    follower,
                    max(self._initial_index, context.log.last_index),
                    self._commits_without_stragglers,
                )
                self._contacts[follower] = FollowerContact(context, follower, self._round)

    def _leave_group(self) -> Become:
        """Its own removal has committed. Naming a successor spares the group an election timeout."""
        context = self.context
        successor = max(
            context.log.configuration.voters, key=lambda voter: (self._match_index(voter), -context.rank(voter))
        )
        self._send_heartbeats(list(self._contacts))
        context.send(successor, TimeoutNow(context.term))
        return Become.FOLLOWER

    def _advance_transfer(self) -> None:
        leadership_transfer, log = self.leadership_transfer, self.context.log
        if leadership_transfer.due and (successor := self.successor()):
            self.transfer(successor)
        if leadership_transfer.target is not None:
            # Waiting for the commit as well means that every proposal has had its answer before the term ends.
            appender = self.appenders.get(leadership_transfer.target)
            leadership_transfer.advance(
                appender is not None and appender.match_index == log.commit_index == log.last_index
            )

    # Heartbeats, and rest.

    def _beat(self) -> None:
        log = self.context.log
        self._reads.fail(self.context.now_s - self.context.settings.stall_s)  # the InitialEntry may never commit
        self._recent_commit_index = max(self._initial_index, log.commit_index)
        if self._may_sleep():
            self._beat_at_s = math.inf
            log.evict(keep_bytes=0)
        else:
            self._send_heartbeats([f for f in self._contacts if self._reads or not self._is_settled(f)])
            self._schedule_beat()

    def _schedule_beat(self) -> None:
        # Beats fall on multiples of the interval, so that those of many groups can share a frame.
        interval_s = self.context.settings.heartbeat_interval_s
        self._beat_at_s = (math.floor(self.context.now_s / interval_s + 1e-6) + 1) * interval_s

    def _send_heartbeats(self, followers: list[Member]) -> None:
        self._round += 1
        for follower in followers:
            if self._contacts[follower].reachable:
                self._contacts[follower].send_heartbeat(self._round, self.appenders[follower].match_index)

    def _is_settled(self, follower: Member) -> bool:
        """Whether the follower needs nothing. One that cannot be reached is woken for when its broker returns."""
        contact = self._contacts[follower]
        level = self.appenders[follower].match_index == contact.announced_commit_index == self.context.log.last_index
        return not contact.reachable or (contact.quiesced and level and not contact.in_doubt)

    def _may_sleep(self) -> bool:
        """With nothing to do and a majority vouched for, a leader needs no timer at all."""
        context, log = self.context, self.context.log
        return (
            log.commit_index == log.last_index
            and not log.writing
            and not self._reads
            and self.leadership_transfer.target is None
            and all(map(self._is_settled, self._contacts))
            and context.quorum_configuration.has_quorum(
                lambda member: member == context.me or self._contacts[member].quiesced
            )
            and self.successor() is None
        )
