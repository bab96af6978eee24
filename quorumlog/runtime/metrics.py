"""Counters that the hot path updates and `/metrics` reads. They are global to the process, and affect no behaviour."""

import threading
from bisect import bisect_left
from collections import deque

BOUNDS_S = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)


class Histogram:
    """A histogram over BOUNDS_S, for any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = [0] * (len(BOUNDS_S) + 1)
        self._total_s = 0.0

    def add(self, seconds: float) -> None:
        bucket = bisect_left(BOUNDS_S, seconds)
        with self._lock:
            self._counts[bucket] += 1
            self._total_s += seconds

    def read(self) -> tuple[list[int], float]:
        """The count of each bucket by itself, and the sum."""
        with self._lock:
            return self._counts.copy(), self._total_s


class ProcessMetrics:
    """The counters that belong to no one partition or connection."""

    def __init__(self) -> None:
        self.commits = Histogram()
        self.fsyncs = Histogram()
        self.loop_delays = Histogram()
        self.elections_won = 0
        self.full_partition_refusals = 0
        self.slow_broker_refusals = 0


METRICS = ProcessMetrics()


class CommitMetrics:
    """Measures the bytes that one replica commits as leader, and how long each entry takes to commit."""

    def __init__(self) -> None:
        self.committed_bytes = 0
        self._open: deque[tuple[int, int, float]] = deque()

    def elected(self) -> None:
        METRICS.elections_won += 1
        self._open.clear()

    def proposed(self, index: int, size_bytes: int, now_s: float) -> None:
        self._open.append((index, size_bytes, now_s))

    def committed(self, index: int, now_s: float) -> None:
        while self._open and self._open[0][0] <= index:
            _, size_bytes, proposed_at_s = self._open.popleft()
            self.committed_bytes += size_bytes
            METRICS.commits.add(now_s - proposed_at_s)
