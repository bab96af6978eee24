"""Bounds the checking of batches that all of a broker's partitions do between two turns of its heartbeats and reads.

Tasks that are woken together run in a row, so a bound for each partition would not do. Work and rest are counted, in
bytes and in turns of the event loop, and never timed: a simulation makes the same choices as a real broker.
"""

import heapq
from collections.abc import Callable
from itertools import count

import trio

from quorumlog.protocol.limits import MIB

from .wakeup import Wakeup

QUANTUM_BYTES = 4 * MIB  # the batch that uses it up may pass it
# A message takes a few turns to be read, acted on and answered. A turn with nothing to do takes some microseconds.
_REST_BYTES_PER_TURN = MIB


class FairQueue:
    """Keep `run` going in a task. It does nothing until the fair queue is used up."""

    def __init__(self) -> None:
        self._spent_bytes = 0
        self._served_mark = 0
        self._waiting: list[tuple[int, int, QueueSlot]] = []
        self._order = count()
        self._wakeup = Wakeup()

    @property
    def used_up(self) -> bool:
        return self._spent_bytes >= QUANTUM_BYTES

    def spend(self, claim: "QueueSlot", work_bytes: int) -> None:
        # The served mark stands still while nobody waits, and a day's work must not be made up for in the next flood.
        lead_bytes = min(max(claim.mark - self._served_mark, 0), QUANTUM_BYTES)
        claim.mark = self._served_mark + lead_bytes + work_bytes
        self._spent_bytes += work_bytes
        if self.used_up:
            self._wakeup.notify()

    def enqueue(self, claim: "QueueSlot") -> None:
        """Those that have had the least go first, so a flood holds up other partitions for one batch at a time."""
        if not claim.waiting:
            claim.waiting = True
            heapq.heappush(self._waiting, (max(claim.mark, self._served_mark), next(self._order), claim))

    async def run(self) -> None:
        while True:
            await self._wakeup.wait()
            for _ in range(self._spent_bytes // _REST_BYTES_PER_TURN):
                await trio.lowlevel.checkpoint()
            self._spent_bytes = 0
            # They are called and not woken, or whichever task happened to run first would take their place.
            while self._waiting and not self.used_up:
                self._served_mark, _, claim = heapq.heappop(self._waiting)
                claim.waiting = False
                claim.serve()


class QueueSlot:
    """One partition's place in the queue. `mark` grows with the work done for it. `serve` must not raise."""

    __slots__ = ("mark", "serve", "waiting")

    def __init__(self, serve: Callable[[], None]) -> None:
        self.mark = 0
        self.serve = serve
        self.waiting = False
