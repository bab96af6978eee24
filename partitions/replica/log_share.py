"""Charges the entries that a Raft log holds in memory to the broker's memory budget."""

from quorumlog.partitions.raft.log import RaftLog
from quorumlog.runtime.budget import Budget, Holding


class LogShare:
    """Counts one replica's entries in memory. Each log has bounds of its own, but a broker has thousands of logs."""

    def __init__(self, budget: Budget, log: RaftLog) -> None:
        self._log = log
        self._caches = budget.caches
        self._proposed = Holding(budget.requests)
        self._unwritten = Holding(budget.replication)
        self._cached = Holding(budget.caches)

    def update(self, *, leading: bool) -> None:
        """A follower's written tail is left out: its leader has counted it, and only more entries may commit it."""
        log, backlog_bytes = self._log, self._log.backlog_bytes
        proposed_bytes = backlog_bytes if leading else 0
        unwritten_bytes = backlog_bytes if backlog_bytes and not leading and log.writing else 0
        cached_bytes = log.cached_bytes - backlog_bytes
        # This follows every step, and few steps change more than one of them.
        if proposed_bytes != self._proposed.size_bytes:
            self._proposed.set(proposed_bytes)
        if unwritten_bytes != self._unwritten.size_bytes:
            self._unwritten.set(unwritten_bytes)
        if cached_bytes != self._cached.size_bytes:
            self._cached.set(cached_bytes)
        if cached_bytes and self._caches.full:
            log.evict(keep_bytes=0)
            self._cached.set(0)

    def release(self) -> None:
        for holding in (self._proposed, self._unwritten, self._cached):
            holding.set(0)
