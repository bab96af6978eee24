"""Virtual time. It stands still while any task can run, and then jumps to whatever is due next."""

import heapq
import math
from itertools import count
from unittest.mock import patch

import trio
import trio._core._run as trio_scheduler

_MAX_LOOKS_AT_ONE_TIME = 500_000


class Timeline(trio.abc.Clock):
    """Events fall on multiples of `grain_s`. A coarse grain makes many arrive at once, as they do on a busy machine."""

    def __init__(self, grain_s=0.0):
        self.now_s = 0.0
        self._grain_s = grain_s
        self._events = []
        self._order = count()
        self._looks = 0
        self._failure = None
        self._scope = trio.CancelScope()

    def run(self, main, seed, limit_s):
        """The result of `await main()`, with trio's own choices drawn from the seed. It raises the first failure."""

        async def guarded():
            try:
                with self._scope:
                    return await main()
            finally:
                self._events.clear()

        self.at(limit_s, lambda: self._fail(TimeoutError(f"still running after {limit_s} s of virtual time")))
        trio_scheduler._r.seed(seed)
        with patch.object(trio_scheduler, "_ALLOW_DETERMINISTIC_SCHEDULING", True):
            try:
                result = trio.run(guarded, clock=self)
            except ExceptionGroup as group:
                self._failure = self._failure or causes(group)[0]
        if self._failure:
            raise self._failure
        return result

    def at(self, time_s, callback):
        """Returns the event, for `cancel`."""
        if self._grain_s:
            time_s = math.ceil(time_s / self._grain_s) * self._grain_s
        event = [time_s, next(self._order), callback]
        heapq.heappush(self._events, event)
        return event

    def after(self, delay_s, callback):
        return self.at(self.now_s + delay_s, callback)

    def cancel(self, event):
        event[2] = None

    def start_clock(self):
        pass

    def current_time(self):
        self._looks += 1
        if self._looks == _MAX_LOOKS_AT_ONE_TIME:
            self._fail(TimeoutError(f"a task is spinning at {self.now_s:.3f} s"))
        return self.now_s

    def deadline_to_sleep_time(self, deadline):
        """Trio asks this when no task can run. Moving time here takes half the turns that its MockClock needs."""
        events = self._events
        while events and events[0][2] is None:
            heapq.heappop(events)
        next_s = min(deadline, events[0][0]) if events else deadline
        if self.now_s < next_s < math.inf:
            self.now_s, self._looks = next_s, 0
        try:
            while events and events[0][0] <= self.now_s:
                if callback := heapq.heappop(events)[2]:
                    callback()
        except Exception as error:
            self._fail(error)
        return 0

    def _fail(self, error):
        self._failure = self._failure or error
        self._scope.cancel()


def causes(error):
    """The exceptions in a group, however deep."""
    if isinstance(error, BaseExceptionGroup):
        return [cause for inner in error.exceptions for cause in causes(inner)]
    return [error]
