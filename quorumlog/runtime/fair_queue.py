"""Shares the event loop's time for checking batches among a broker's partitions, by start-time fair queueing.

After each quantum of work, all checking pauses for a few turns of the loop, so that heartbeats and reads get through.
The quantum is shared because tasks that wake together run back to back: a bound for each partition would add up. Work
is counted in bytes and pauses in turns, never in seconds, so a simulation makes the same choices as a real broker.
"""

import heapq
from collections.abc import Callable
from itertools import count

import trio

from quorumlog.protocol.limits import MIB

from .wakeup import Wakeup

QUANTUM_BYTES = 4 * MIB  # the work between two pauses. The last batch may exceed it.
# A message takes a few turns to be read, acted on and answered. A turn with nothing to do takes some microseconds.
_REST_BYTES_PER_TURN = MIB


class FairQueue:
    """Keep `run` going in a task. Partitions work freely until the quantum is used up, and then queue.

    Time here is virtual, and measured in bytes of work. A partition's finish time advances by the work done for it. It
    queues with a start time: its finish time or the virtual time, whichever is later, so idling earns no credit. The
    earliest start is served first, and becomes the virtual time.
    """

    def __init__(self) -> None:
        self._spent_bytes = 0
        self._virtual_time = 0
        self._waiting: list[tuple[int, int, QueueSlot]] = []
        self._order = count()
        self._wakeup = Wakeup()

    @property
    def used_up(self) -> bool:
        return self._spent_bytes >= QUANTUM_BYTES

    def spend(self, slot: "QueueSlot", work_bytes: int) -> None:
        """Charge work that has been done to the quantum, and to the partition's finish time."""
        # Virtual time advances only while partitions queue, but finish times advance with all work. So cap how far a
        # partition can be ahead, or one that was busy all day would go last for as long in the next overload.
        lead_bytes = min(max(slot.finish_time - self._virtual_time, 0), QUANTUM_BYTES)
        slot.finish_time = self._virtual_time + lead_bytes + work_bytes
        self._spent_bytes += work_bytes
        if self.used_up:
            self._wakeup.notify()

    def enqueue(self, slot: "QueueSlot") -> None:
        """Wait for a turn. Those that have had the least go first, so a flood delays the others by one batch."""
        if not slot.waiting:
            slot.waiting = True
            heapq.heappush(self._waiting, (max(slot.finish_time, self._virtual_time), next(self._order), slot))

    async def run(self) -> None:
        while True:
            await self._wakeup.wait()
            for _ in range(self._spent_bytes // _REST_BYTES_PER_TURN):
                await trio.lowlevel.checkpoint()
            self._spent_bytes = 0
            # Serve them from this task. If their own tasks were woken, trio's order would replace the queue's.
            while self._waiting and not self.used_up:
                self._virtual_time, _, slot = heapq.heappop(self._waiting)
                slot.waiting = False
                slot.serve()


class QueueSlot:
    """One partition's state in the queue. The queue calls `serve` at its turn, which must not raise."""

    __slots__ = ("finish_time", "serve", "waiting")

    def __init__(self, serve: Callable[[], None]) -> None:
        self.finish_time = 0
        self.serve = serve
        self.waiting = False
