"""The reader of the paced workload, as a process. It takes a topic and a count on stdin, and answers on stdout."""

import asyncio
import pickle
import sys
import time
from collections.abc import Sequence

from benchmarks.systems.base import Topic, Use

# When each record arrived, by the clock that all processes share; their values; the CPU seconds since the first.
Arrivals = tuple[list[float], list[bytes | None], float]


async def follow(topic: Topic, count: int) -> Arrivals:
    times_s: list[float] = []
    values: list[bytes | None] = []
    cpu_before_s = 0.0

    def note(arrived: Sequence[bytes | None]) -> None:
        nonlocal cpu_before_s
        times_s.extend([time.monotonic()] * len(arrived))
        if not values:
            cpu_before_s = time.process_time()
            _answer("ready")
        values.extend(arrived)

    async with topic.reader(Use.PACED) as reader:
        await reader.read(count, note)
        return times_s, values, time.process_time() - cpu_before_s


def _answer(message: object) -> None:
    pickle.dump(message, sys.stdout.buffer)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    _answer(asyncio.run(follow(*pickle.load(sys.stdin.buffer))))
