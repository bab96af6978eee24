"""Notices when the event loop has stood still, as it does while an async handler makes a blocking call."""

from quorumlog.client.routing.scheduler import Callback, Scheduler

_CHECKS_PER_SESSION = 30  # a heartbeat takes a few turns of the loop, which must fit in a session if none is noticed
_SHORTEST_STALL_S = 0.02


class Stalls:
    def __init__(self, scheduler: Scheduler, session_s: float, on_stall: Callback) -> None:
        self.longest_s = 0.0  # since its owner last cleared this
        self._scheduler = scheduler
        self._on_stall = on_stall
        self._period_s = max(_SHORTEST_STALL_S, session_s / _CHECKS_PER_SESSION)
        self._due_s = scheduler.now() + self._period_s
        self._timer = scheduler.after(self._period_s, self._tick)

    def check(self) -> None:
        """For a task that may run before the timer does."""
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
