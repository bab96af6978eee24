"""How callbacks wake the one task that does their work."""

import trio


class Wakeup:
    """An auto-reset event for one waiter. Notifications merge, and one that finds no waiter ends the next wait."""

    __slots__ = ("_notified", "_waiter")

    def __init__(self) -> None:
        self._notified = False
        self._waiter: trio.lowlevel.Task | None = None

    def notify(self) -> None:
        self._notified = True
        if (waiter := self._waiter) is not None:
            self._waiter = None
            trio.lowlevel.reschedule(waiter)

    async def wait(self) -> None:
        if self._notified:
            await trio.lowlevel.checkpoint()
        else:
            self._waiter = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(self._abort)
        self._notified = False

    def _abort(self, _: object) -> trio.lowlevel.Abort:
        self._waiter = None
        return trio.lowlevel.Abort.SUCCEEDED
