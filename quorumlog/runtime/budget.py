"""A process's memory budget, split into pools. Bytes that wait anywhere are counted in one of them.

The pools are separate so that they cannot deadlock: requests drain as entries commit, answers as clients read, and
entries from leaders as the disk takes them. Heartbeats, votes and acknowledgements are in no pool, and never wait.
"""

from collections import deque
from collections.abc import Callable, Iterator

import trio

from quorumlog.protocol.cluster import Problem
from quorumlog.protocol.limits import KIB, MIB

from .problems import WARNING

DEFAULT_BUDGET_BYTES = 2048 * MIB

# With three brokers, pools and shares take 24 parts. The rest is for the interpreter, state, and temporary copies.
_PARTS = 32
_CONNECTION_BYTES = 64 * KIB
_LASTING_S = 10.0
_QUIET_S = 1.0


class Pool:
    """A semaphore over bytes, for one event loop. While under its limit it admits any size, so nothing is too large.

    `waits` and `refusals` count backpressure. `holds` describes the contents, for messages.
    """

    def __init__(self, name: str, holds: str, limit_bytes: int) -> None:
        self.name = name
        self.holds = holds
        self.limit_bytes = limit_bytes
        self.held_bytes = 0
        self.waits = 0
        self.refusals = 0
        self._waiters: deque[tuple[int, Callable[[], object]]] = deque()

    @property
    def full(self) -> bool:
        return self.held_bytes >= self.limit_bytes

    def try_take(self, size_bytes: int) -> bool:
        if self.held_bytes >= self.limit_bytes:
            return False
        self.held_bytes += size_bytes
        return True

    def take(self, size_bytes: int) -> None:
        """Count bytes that are in memory already, even if the pool is full."""
        self.held_bytes += size_bytes

    def take_then(self, size_bytes: int, then: Callable[[], object]) -> None:
        """Call `then` once the bytes are taken, in order of arrival. It may run inside a `give`, so keep it short."""
        if self.try_take(size_bytes):
            then()
        else:
            self.waits += 1
            self._waiters.append((size_bytes, then))

    def withdraw(self, size_bytes: int, then: Callable[[], object]) -> None:
        """Undo a `take_then` that is still waiting."""
        self._waiters.remove((size_bytes, then))

    async def acquire(self, size_bytes: int) -> None:
        """Returns with no checkpoint if there is room. If it is cancelled, it has taken nothing."""
        if self.try_take(size_bytes):
            return
        granted = trio.Event()
        self.take_then(size_bytes, granted.set)
        try:
            await granted.wait()
        except BaseException:
            if granted.is_set():
                self.give(size_bytes)
            else:
                self.withdraw(size_bytes, granted.set)
            raise

    def give(self, size_bytes: int) -> None:
        self.held_bytes -= size_bytes
        while self._waiters and self.held_bytes < self.limit_bytes:
            wanted_bytes, then = self._waiters.popleft()
            self.held_bytes += wanted_bytes
            then()

    def refuse(self) -> str:
        """Count a refusal, and return the message for it."""
        self.refusals += 1
        return f"{self.describe()} (memory_budget_mib)"

    def describe(self) -> str:
        return f"{self.holds} fill their {self.limit_bytes / MIB:,.0f} MiB of the memory budget"


class Holding:
    """One owner's bytes in a pool. The owner sets its total, and this passes the difference on to the pool."""

    __slots__ = ("_pool", "size_bytes")

    def __init__(self, pool: Pool) -> None:
        self.size_bytes = 0
        self._pool = pool

    async def acquire(self, size_bytes: int) -> None:
        """Wait for room for that many more."""
        await self._pool.acquire(size_bytes)
        self.size_bytes += size_bytes

    def set(self, size_bytes: int) -> None:
        if size_bytes != self.size_bytes:
            freed_bytes, self.size_bytes = self.size_bytes - size_bytes, size_bytes
            self._pool.give(freed_bytes)


class Budget:
    """The pools and limits of one process. `evictions` counts connections closed for holding scarce memory."""

    def __init__(self, total_bytes: int = DEFAULT_BUDGET_BYTES) -> None:
        part = total_bytes // _PARTS
        self.requests = Pool("requests", "appends under way", 2 * part)
        self.answers = Pool("answers", "answers to reads", 2 * part)
        self.calls = Pool("calls", "open calls and followed partitions", 4 * part)
        self.replication = Pool("replication", "entries that wait for the disk", 2 * part)
        self.caches = Pool("caches", "recent entries", part)
        self.pools = self.requests, self.answers, self.calls, self.replication, self.caches
        # These are plain limits, which their users enforce.
        self.unsent_bytes = part  # of entries for one other broker, and again of requests that are forwarded to it
        self.http_bytes = 2 * part  # of bodies, and again of answers
        self.key_index_bytes = part
        self.key_indexes = 0  # that are open, and share those bytes equally
        self.connections = 4 * part // _CONNECTION_BYTES
        self.evictions = 0
        self.large_answer_bytes = 0  # a recent size: answers hold whole entries, so may exceed what was asked
        self._pressure: dict[Pool, _Pressure] = {pool: _Pressure() for pool in self.pools if pool is not self.caches}

    def watch(self, now_s: float) -> None:
        """Call it several times a second, so that `problems` can tell lasting pushback from a burst."""
        for pool, pressure in self._pressure.items():
            pressure.note(pool, now_s)

    def problems(self, broker: int) -> Iterator[Problem]:
        for pool, pressure in self._pressure.items():
            if pressure.lasting:
                cure = "send less, check the disks and the slowest clients, or raise memory_budget_mib"
                message = f"broker {broker} is pushing back: {pool.describe()}"
                yield Problem("memory_budget", WARNING, message, cure, broker)


class _Pressure:
    """Tracks whether a pool has pushed back for _LASTING_S, with no break longer than _QUIET_S."""

    def __init__(self) -> None:
        self.lasting = False
        self._pushbacks = 0
        self._since_s: float | None = None
        self._seen_at_s = 0.0

    def note(self, pool: Pool, now_s: float) -> None:
        pushbacks = pool.waits + pool.refusals
        if pool.full or pushbacks != self._pushbacks:
            self._pushbacks, self._seen_at_s = pushbacks, now_s
            self._since_s = now_s if self._since_s is None else self._since_s
        elif now_s - self._seen_at_s > _QUIET_S:
            self._since_s = None
        self.lasting = self._since_s is not None and self._seen_at_s - self._since_s >= _LASTING_S
