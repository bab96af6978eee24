"""What a replica remembers about reads of its own disk that hung while it led.

A leader reads old entries from its disk for a follower that is behind. If that read hangs and commits need that
follower, the leader steps down (see `step_down.py`). This module keeps it from being elected again at once.
"""

import math
from collections.abc import Iterable

from .entries import Member


class HungReads:
    """It outlives the leader role, since a read may finish long after the replica has stepped down."""

    def __init__(self, stall_s: float) -> None:
        self.max_wait_s = stall_s  # a read that has taken this long counts as hung
        self._stall_s = stall_s
        self._followers: set[Member] = set()
        self._back_off_until_s = -math.inf

    @property
    def outstanding(self) -> bool:
        """Whether a read that had hung when this replica stopped leading has still not finished."""
        return bool(self._followers)

    def backing_off(self, now_s: float) -> bool:
        return self.outstanding and now_s < self._back_off_until_s

    def back_off(self, now_s: float) -> None:
        """Do not campaign for a while. It cannot be for ever, since this replica's log may be the only one to win."""
        self._back_off_until_s = now_s + self._stall_s

    def stepped_down(self, waiting: Iterable[Member]) -> None:
        """`waiting` are the followers whose reads have hung."""
        self._followers = set(waiting)

    def finished(self, follower: Member) -> None:
        if self._followers == {follower}:
            # The read was only slow, and stepping down threw its result away. Allow the next one longer, or a disk that
            # is always this slow would never get the follower caught up.
            self.max_wait_s *= 2
        self._followers.discard(follower)

    def served(self, took_s: float) -> None:
        """A read has finished while this replica leads. A quick one restores the usual limit."""
        if took_s < self._stall_s:
            self.max_wait_s = self._stall_s
