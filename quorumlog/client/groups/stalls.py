"""Notices when the event loop has been blocked, as it is while an async handler makes a blocking call."""

from quorumlog.client.routing.scheduler import Callback, Scheduler

_CHECKS_PER_SESSION = 30  # so that stalls too short to notice cannot delay a heartbeat by a whole session
_SHORTEST_STALL_S = 0.02


class StallDetector:
    """Calls `on_stall` when its periodic timer is more than one period late."""

    def __init__(self, scheduler: Scheduler, session_s: float, on_stall: Callback) -> None:
        self.longest_s = 0.0  # since its owner last cleared this
        self._scheduler = scheduler
        self._on_stall = on_stall
        self._period_s = max(_SHORTEST_STALL_S, session_s / _CHECKS_PER_SESSION)
        self._due_s = scheduler.now() + self._period_s
        self._timer = scheduler.after(self._period_s, self._tick)

    def check(self) -> None:
        """Check now. After a stall, the consumer's task may run before the timer does."""
        if (late_s := self._scheduler.now() - self._due_s) > self._period_s:
            self.longest_s = max(self.longest_s, late_s + self._period_s)
            self._due_s += late_s
            self._on_stall()

    def stop(self) -> None:
        self._scheduler.cancel(self._timer)

    def _tick(self) -> None:
        self.check()
        self._due_s = self._scheduler.now() + self._period_s
        self._timer = self._scheduler.after(self._period_s, self._tick)
