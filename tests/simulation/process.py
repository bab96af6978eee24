"""One life of a simulated process. All that reaches or leaves it goes through `call`, so it can pause or end."""

import math
from contextlib import contextmanager
from functools import partial

import trio

from quorumlog.runtime.clock import Clock

EPOCH_MS = 1_700_000_000_000


class Process:
    def __init__(self):
        self.alive = True
        self.paused = False
        self._held = []

    def call(self, callback):
        if self.paused:
            self._held.append(callback)
        elif self.alive:
            callback()

    def pause(self):
        self.paused = self.alive

    def resume(self):
        self.paused = False
        held, self._held = self._held, []
        for callback in held:
            self.call(callback)

    @contextmanager
    def pausing(self):
        self.pause()
        try:
            yield
        finally:
            self.resume()

    def die(self):
        self.alive = self.paused = False


class ProcessClock(Clock):
    """It runs at its machine's rate from an origin of its own, and wakes nobody while the process is paused."""

    def __init__(self, timeline, machine, process, origin_s):
        super().__init__()
        self.machine = machine
        self.process = process
        self._timeline = timeline
        self._rate = machine.clock_rate
        self._origin_s = origin_s

    def now(self):
        return self._origin_s + self._timeline.now_s * self._rate

    def wall_ms(self):
        return EPOCH_MS + int(self._timeline.now_s * self._rate * 1000) + self.machine.wall_offset_ms

    async def sleep_until(self, deadline_s):
        if deadline_s == math.inf:
            await trio.sleep_forever()
        task = trio.lowlevel.current_task()

        def wake():
            if task:
                trio.lowlevel.reschedule(task)

        def abort(_):
            nonlocal task
            task = None
            self._timeline.cancel(event)
            return trio.lowlevel.Abort.SUCCEEDED

        event = self._timeline.at((deadline_s - self._origin_s) / self._rate + 1e-9, partial(self.process.call, wake))
        await trio.lowlevel.wait_task_rescheduled(abort)
