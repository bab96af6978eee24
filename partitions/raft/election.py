"""When a replica stands, whom it may vote for, and how votes are counted. Priority affects only the first."""

from .context import RaftContext
from .entries import Configuration, Member
from .messages import RequestVote


class VoteQuorum:
    """The grants of one round. A voter counts once, however often its grant arrives."""

    def __init__(self, configuration: Configuration) -> None:
        self._configuration = configuration
        self._granted: set[Member] = set()

    def grant(self, voter: Member) -> None:
        self._granted.add(voter)

    @property
    def undecided(self) -> list[Member]:
        configuration = self._configuration
        return [m for m in configuration.members if configuration.is_voter(m) and m not in self._granted]

    @property
    def won(self) -> bool:
        return self._configuration.has_quorum(self._granted.__contains__)


def election_timeout_s(context: RaftContext) -> float:
    """From one to two of the shortest timeout. Each rank draws from its own slice, so the preferred stand first."""
    rank = context.rank(context.me)
    slices = max(len(context.priorities), rank + 1)
    return context.settings.election_timeout_s * (1 + (rank + context.random.random()) / slices)


def goes_before(context: RaftContext, rival: Member) -> bool:
    """Ties go by member, since two that stood at the same moment would split the vote."""
    return (context.rank(rival), rival) < (context.rank(context.me), context.me)


def stagger_s(context: RaftContext, gone: Member) -> float:
    """The wait when the leader is known to be gone: just enough to let each voter of higher priority go first."""
    ahead = (voter for voter in context.log.configuration.voters if goes_before(context, voter))
    rivals = sum(voter != gone and voter.broker not in context.unreachable for voter in ahead)
    return rivals * context.settings.heartbeat_interval_s / 4


def may_campaign(context: RaftContext) -> bool:
    """A voter whose removal has not committed still stands: it may hold the only log that can finish the change."""
    superseded = context.log.superseded_configuration
    return context.log.configuration.is_voter(context.me) or (
        superseded is not None and superseded.is_voter(context.me)
    )


def can_take_over(context: RaftContext) -> bool:
    """Standing when invited skips the pre-vote, so one that cannot reach a majority would only cause an outage."""
    reaches_majority = context.quorum_configuration.has_quorum(lambda member: member.broker not in context.unreachable)
    return context.willing_to_lead and not context.impaired and not context.hung_reads.outstanding and reaches_majority


def deserves_vote(context: RaftContext, candidate: Member, request: RequestVote) -> bool:
    """Whether this replica is a voter is not asked: the candidate may know of a promotion that has not arrived."""
    free = request.term > context.term or (not request.pre_vote and context.vote in (None, candidate))
    return free and log_is_fresh(context, request)


def log_is_fresh(context: RaftContext, request: RequestVote) -> bool:
    """Every committed entry is on a majority, so this check alone keeps them all in every later leader's log."""
    return (request.last_term, request.last_index) >= context.required_log
