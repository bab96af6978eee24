"""How fast a broker's leaders may send old entries to followers that are behind, so that appends keep their share."""

import math


class CatchUpThrottle:
    """One is shared by all of a broker's groups. Senders pay afterwards, so each one's first message never waits."""

    def __init__(self, bytes_per_s: float = math.inf) -> None:
        self._bytes_per_s = bytes_per_s
        self._paid_at_s = -math.inf

    def spend(self, size_bytes: int, now_s: float) -> float:
        """When the spender may send again. That is after all who spent before it, so they take turns."""
        self._paid_at_s = max(self._paid_at_s, now_s) + size_bytes / self._bytes_per_s
        return self._paid_at_s
