"""Times a stretch of work, and says how much of a core and how much memory went into it."""

import gc
import os
import re
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil


@dataclass(frozen=True)
class Measurement:
    """CPU shares are in cores. A `thread_cpu` near 1 means that the thread which calls the client is the limit."""

    figure: str
    value: float
    client_cpu: float | None = None
    thread_cpu: float | None = None
    brokers_cpu: float | None = None


class Meter:
    def __init__(self, broker_pids: Iterable[int]) -> None:
        self._brokers = [psutil.Process(pid) for pid in broker_pids]

    def __enter__(self) -> Self:
        # One workload's garbage and unwritten pages must not be charged to the next.
        gc.collect()
        os.sync()
        self._before_s = self._cpu_s()
        self.began_s = time.monotonic()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.elapsed_s = self.so_far_s()
            spans = zip(self._before_s, self._cpu_s(), strict=True)
            self._client, self._thread, *self.each_broker_cpu = [(end - start) / self.elapsed_s for start, end in spans]

    def so_far_s(self) -> float:
        return time.monotonic() - self.began_s

    def measurement(self, figure: str, value: float, *, other_client_cpu: float = 0) -> Measurement:
        return Measurement(figure, value, self._client + other_client_cpu, self._thread, sum(self.each_broker_cpu))

    def _cpu_s(self) -> list[float]:
        brokers = [broker.cpu_times() for broker in self._brokers]
        return [time.process_time(), time.thread_time(), *(times.user + times.system for times in brokers)]


def forget_peak_memory(pids: Iterable[int]) -> None:
    if sys.platform == "linux":
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")


def peak_memory_mb(pid: int) -> float:
    """The most that was resident since it was last forgotten. Only Linux keeps that; elsewhere it is the present."""
    if sys.platform != "linux":
        return psutil.Process(pid).memory_info().rss / 1e6
    [peak_kib] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(peak_kib) * 1024 / 1e6
