"""What a replica remembers of reads for followers that hung while it led."""

import math
from collections.abc import Iterable

from .entries import Member


class HungReads:
    def __init__(self, stall_s: float) -> None:
        self.max_wait_s = stall_s  # a read that has taken this long counts as hung
        self._stall_s = stall_s
        self._followers: set[Member] = set()
        self._stand_back_until_s = -math.inf

    @property
    def outstanding(self) -> bool:
        return bool(self._followers)

    def standing_back(self, now_s: float) -> bool:
        return self.outstanding and now_s < self._stand_back_until_s

    def stand_back(self, now_s: float) -> None:
        """Only for a while: this replica may have the one log that can win, and can then try anew."""
        self._stand_back_until_s = now_s + self._stall_s

    def left_office(self, waiting: Iterable[Member]) -> None:
        self._followers = set(waiting)

    def finished(self, follower: Member) -> None:
        if self._followers == {follower}:
            # The read was only slow, and resigning has wasted it. With no more timeout, the next would be wasted too.
            self.max_wait_s *= 2
        self._followers.discard(follower)

    def served(self, took_s: float) -> None:
        if took_s < self._stall_s:
            self.max_wait_s = self._stall_s
