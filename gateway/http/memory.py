"""The HTTP listener's share of the memory budget. It has its own pools, since it runs on its own event loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto

import trio

from quorumlog.client.reading.prefetch import FETCH_BYTES
from quorumlog.runtime.budget import Budget, Pool

COPIES = 4  # how many times a record is in memory at once: as JSON, in hypercorn, decoded, and in batches

_CHECK_S = 1.0
_STALLED_CHECKS = 5
_PERMIT_BYTES = COPIES * FETCH_BYTES


class Transfer:
    """A request or response body in transit. Its owner resets `checks` to 0 whenever it makes progress."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.checks = 0
        self.scope = trio.CancelScope()


class HttpMemory:
    """The listener's memory pools. Keep `run` going in a task: it finds the transfers that have stalled."""

    def __init__(self, budget_bytes: int) -> None:
        share_bytes = Budget(budget_bytes).http_bytes
        self.bodies = Pool("http_bodies", "the bodies of HTTP requests", share_bytes)
        self.answers = Pool("http_answers", "answers to HTTP clients", share_bytes)
        self._transfers: set[Transfer] = set()

    @contextmanager
    def watching(self, pool: Pool) -> Iterator[Transfer]:
        """Raises trio.TooSlowError if the client stalls while the pool is full."""
        transfer = Transfer(pool)
        self._transfers.add(transfer)
        try:
            with transfer.scope:
                yield transfer
        finally:
            self._transfers.remove(transfer)
        if transfer.scope.cancelled_caught:
            raise trio.TooSlowError

    async def run(self) -> None:
        while True:
            await trio.sleep(_CHECK_S)
            for transfer in self._transfers:
                transfer.checks += 1
                if transfer.checks > _STALLED_CHECKS and transfer.pool.full:
                    transfer.scope.cancel()


class _Stage(Enum):
    """Where a `PoolPermit` is in taking room for one fetch."""

    IDLE = auto()
    WAITING = auto()
    GRANTED = auto()
    USED = auto()


class PoolPermit:
    """One reader's `FetchPermit`. A fetch waits for room in the pool, and keeps it until its records are taken."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._stage = _Stage.IDLE
        self._resume: Callable[[], object] = lambda: None

    def begin(self, resume: Callable[[], object]) -> bool:
        if self._stage is _Stage.GRANTED or (self._stage is _Stage.IDLE and self._pool.try_take(_PERMIT_BYTES)):
            self._stage = _Stage.USED
            return True
        if self._stage is _Stage.IDLE:
            self._stage, self._resume = _Stage.WAITING, resume
            self._pool.take_then(_PERMIT_BYTES, self._grant)
        return False

    def end(self) -> None:
        if self._stage is _Stage.USED:
            self.close()

    def close(self) -> None:
        stage, self._stage = self._stage, _Stage.IDLE
        if stage is _Stage.WAITING:
            self._pool.withdraw(_PERMIT_BYTES, self._grant)
        elif stage is not _Stage.IDLE:
            self._pool.give(_PERMIT_BYTES)

    def _grant(self) -> None:
        self._stage = _Stage.GRANTED
        self._resume()
