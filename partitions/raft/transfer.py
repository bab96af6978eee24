"""Passing leadership on: to a voter of higher priority, to one that is asked for, or to any when the broker stops."""

import math
from collections.abc import Callable

from .context import RaftContext
from .entries import Member
from .messages import TimeoutNow

_MAX_BACKOFF_TIMEOUTS = 60


class LeadershipTransfer:
    """While there is a `target`, the leader takes no proposals, so that the target can draw level."""

    def __init__(self, context: RaftContext) -> None:
        self.target: Member | None = None
        self.deadline_s = math.inf
        self.ever_ordered = False  # the order may arrive at any later time, so it voids the lease for the whole term
        self._context = context
        self._ordered = False
        self._backoff_s = context.settings.election_timeout_s
        self._calm_until_s = context.now_s + self._backoff_s

    @property
    def due(self) -> bool:
        """A hand-over that fails costs an outage, so those made for priority alone are spaced out."""
        return self.target is None and (self._context.shutting_down or self._context.now_s >= self._calm_until_s)

    def hurry(self) -> None:
        self._calm_until_s = -math.inf

    def choose(self, fit: Callable[[Member], bool]) -> Member | None:
        """The voter that should lead instead of this one, if there is one that is fit to."""
        context = self._context
        better_than = math.inf if context.shutting_down or context.impaired else context.rank(context.me)
        if better_than == 0:
            return None
        voters = (v for v in context.log.configuration.voters if v != context.me and context.rank(v) < better_than)
        return min(filter(fit, voters), key=context.rank, default=None)

    def begin(self, target: Member) -> None:
        if target != self.target:  # asking again does not put off the deadline
            self.target, self._ordered = target, False
            self.deadline_s = self._context.now_s + self._context.settings.election_timeout_s

    def advance(self, target_is_level: bool) -> None:
        context = self._context
        assert self.target is not None
        if context.now_s >= self.deadline_s or self.target not in context.log.configuration.voters:
            self.abandon()
        elif target_is_level and not self._ordered:
            self._ordered = self.ever_ordered = True
            context.send(self.target, TimeoutNow(context.term))

    def abandon(self) -> None:
        timeout_s = self._context.settings.election_timeout_s
        self.target, self.deadline_s = None, math.inf
        self._backoff_s = min(2 * self._backoff_s, _MAX_BACKOFF_TIMEOUTS * timeout_s)
        self._calm_until_s = self._context.now_s + self._backoff_s
