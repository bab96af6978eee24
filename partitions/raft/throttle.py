"""How fast a broker's leaders may send old entries to followers that are behind, so that appends keep their share."""

import math


class CatchUpThrottle:
    """All of a broker's groups share one. A sender is charged after it sends, so its first message never waits."""

    def __init__(self, bytes_per_s: float = math.inf) -> None:
        self._bytes_per_s = bytes_per_s
        self._paid_at_s = -math.inf

    def spend(self, size_bytes: int, now_s: float) -> float:
        """Returns when the sender may send again. That is after all who were charged before it, so they take turns."""
        self._paid_at_s = max(self._paid_at_s, now_s) + size_bytes / self._bytes_per_s
        return self._paid_at_s
