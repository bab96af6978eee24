"""How long one append takes, and how long a record takes to reach a waiting reader."""

import asyncio
import pickle
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Any

from benchmarks.errors import BenchmarkError
from benchmarks.meter import Measurement
from benchmarks.processes import Children
from benchmarks.records import InOrder, records_of
from benchmarks.systems.base import Use

from .follower import Arrivals
from .trial import Trial, check_length, percentile_ms, verify

PACED_RECORDS_PER_S = 5000
_CHECKOUT = Path(__file__).parents[2]


async def single(trial: Trial) -> list[Measurement]:
    records = records_of()
    topic = await trial.create_topic()
    latencies_s: list[float] = []
    async with topic.writer(Use.SINGLE) as writer:
        await writer.append(records.at(0))
        with trial.meter() as meter:
            while not latencies_s or meter.so_far_s() < trial.scale.main_s:
                value = records.at(1 + len(latencies_s))
                began_s = time.monotonic()
                await writer.append(value)
                latencies_s.append(time.monotonic() - began_s)
    await verify(topic, records, 1 + len(latencies_s))
    await topic.delete()
    return [meter.measurement(f"single_p{percent}", percentile_ms(latencies_s, percent)) for percent in (50, 99)]


async def paced(trial: Trial) -> list[Measurement]:
    """The reader is another process. Latency runs from when a record was due, so a sender that falls behind pays."""
    records = records_of()
    timed = round(trial.scale.main_s * PACED_RECORDS_PER_S)
    untimed = 1 + timed // 10  # a record to prove that the reader is waiting, and a run-up
    count = untimed + timed
    topic = await trial.create_topic()
    with Children() as children:
        command = [sys.executable, "-m", "benchmarks.workloads.follower"]
        follower = children.spawn(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=_CHECKOUT)
        assert follower.stdin and follower.stdout
        pickle.dump((topic, count), follower.stdin)
        follower.stdin.flush()
        async with topic.writer(Use.PACED) as writer:
            await writer.send([records.at(0)])
            await writer.flush()
            await _receive(follower.stdout)
            with trial.meter() as meter:
                sent = 1
                while sent < count:
                    await asyncio.sleep(sent / PACED_RECORDS_PER_S - meter.so_far_s())
                    due = min(count, 1 + int(meter.so_far_s() * PACED_RECORDS_PER_S))
                    if due > sent:
                        await writer.send(records.slice(sent, due - sent))
                        sent = due
                await writer.flush()
        arrivals: Arrivals = await _receive(follower.stdout)
    times_s, values, reader_cpu_s = arrivals
    check = InOrder(records, count)
    check.take(values)
    check.finish()
    await check_length(topic, count)
    await topic.delete()
    latencies_s = [times_s[n] - (meter.began_s + n / PACED_RECORDS_PER_S) for n in range(untimed, count)]
    reader_cpu = reader_cpu_s / meter.elapsed_s
    return [
        meter.measurement(f"paced_p{percent}", percentile_ms(latencies_s, percent), other_client_cpu=reader_cpu)
        for percent in (50, 99)
    ]


async def _receive(pipe: IO[bytes]) -> Any:
    try:
        return await asyncio.to_thread(pickle.load, pipe)
    except EOFError:
        raise BenchmarkError("the reader's process failed") from None
