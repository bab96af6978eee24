"""The candidate: asks first whether it would win, and raises its term only if it would."""

from quorumlog.partitions.raft.context import RaftContext
from quorumlog.partitions.raft.election import VoteQuorum, election_timeout_s, goes_before
from quorumlog.partitions.raft.entries import Member
from quorumlog.partitions.raft.messages import Message, RequestVote, VoteReply

from .role import Become, Role


class CandidateRole(Role):
    """One instance is one round, of pre-votes or of votes."""

    def __init__(self, state: RaftContext, *, pre_vote: bool, invited: bool = False) -> None:
        super().__init__(state)
        self.pre_vote = pre_vote
        if not pre_vote:
            state.set_term_and_vote(state.term + 1, state.me)
        term = state.term + 1 if pre_vote else state.term
        self._request = RequestVote(term, state.log.last_index, state.log.last_term, pre_vote, invited)
        self._votes = VoteQuorum(state.electorate)
        self._votes.grant(state.me)
        self._give_up_at_s = state.now_s + election_timeout_s(state)
        self._ask_at_s = state.now_s
        self._ask_interval_s = state.settings.heartbeat_interval_s / 10

    @property
    def deadline_s(self) -> float:
        return min(self._ask_at_s, self._give_up_at_s) if self.state.vote_is_durable else self._give_up_at_s

    @property
    def _won(self) -> bool:
        return self._votes.won and self.state.vote_is_durable

    def receive(self, sender: Member, message: Message) -> Become | None:
        if message != VoteReply(self._request.term, granted=True, pre_vote=self.pre_vote):
            return None
        self._votes.grant(sender)
        # Not left to `act`: a rival's pre-vote may be next in this run of events, and granting it would split the vote.
        return Become.CANDIDATE if self.pre_vote and self._won and self.state.willing_to_lead else None

    def act(self) -> Become | None:
        state = self.state
        if not state.willing_to_lead:
            return Become.FOLLOWER
        if self._won:
            return Become.CANDIDATE if self.pre_vote else Become.LEADER
        if state.now_s >= self._give_up_at_s:
            return Become.PRE_CANDIDATE
        if state.now_s >= self._ask_at_s and state.vote_is_durable:
            self._ask()
        return None

    def on_granted(self, candidate: Member, pre_vote: bool) -> Become | None:
        # Two replicas that canvass at once would grant each other's pre-vote and then split the vote.
        outranked = goes_before(self.state, candidate)
        return Become.FOLLOWER if self.pre_vote and (outranked or not pre_vote) else None

    def on_peer_returned(self, broker: int) -> None:
        self._ask_at_s = self.state.now_s
        self._ask_interval_s = self.state.settings.heartbeat_interval_s / 10

    def _ask(self) -> None:
        """A refusal is not final: that voter may be about to notice that the leader is gone, or to open its replica."""
        state = self.state
        voters = [voter for voter in self._votes.undecided if voter.broker not in state.unreachable]
        for voter in voters:
            state.send(voter, self._request)
        self._ask_at_s = state.now_s + self._ask_interval_s if voters else self._give_up_at_s
        self._ask_interval_s *= 2
