"""The longest wait between acknowledgements, one append at a time, when the leader is lost."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from benchmarks.meter import Measurement
from benchmarks.records import records_of
from benchmarks.systems.base import Topic, Use

from .trial import Trial, verify


async def kill(trial: Trial) -> list[Measurement]:
    topic = await trial.create_topic()
    leader = await topic.leader()
    gap_ms, count = await _longest_gap(trial, topic, lambda: trial.cluster.kill(leader))
    await verify(topic, records_of(), count)
    return [Measurement("kill_gap", gap_ms)]


async def pause(trial: Trial) -> list[Measurement]:
    brokers = trial.quorumlog.brokers
    return [Measurement("pause_gap", await _gap_and_mend(trial, brokers.pause, brokers.resume))]


async def terminate(trial: Trial) -> list[Measurement]:
    brokers = trial.quorumlog.brokers
    return [Measurement("terminate_gap", await _gap_and_mend(trial, brokers.stop, brokers.start))]


async def _gap_and_mend(trial: Trial, fault: Callable[[int], None], mend: Callable[[int], None]) -> float:
    topic = await trial.quorumlog.create_topic(trial.topic_name)
    leader = await topic.leader()
    gap_ms, count = await _longest_gap(trial, topic, lambda: fault(leader))
    mend(leader)
    await topic.settle()
    await verify(topic, records_of(), count)
    await topic.delete()
    return gap_ms


async def _longest_gap(trial: Trial, topic: Topic, fault: Callable[[], None]) -> tuple[float, int]:
    """The gap in milliseconds, and the count of records appended."""

    def strike() -> None:
        time.sleep(trial.scale.calm_s)
        fault()

    records = records_of()
    async with topic.writer(Use.FAILOVER) as writer:
        await writer.append(records.at(0))
        count = 1
        longest_s = 0.0
        recovered_s = None
        acknowledged_s = time.monotonic()
        # From a thread, so that the fault can land in the middle of an append.
        with ThreadPoolExecutor(1) as thread:
            struck = thread.submit(strike)
            while recovered_s is None or acknowledged_s < recovered_s + trial.scale.calm_s:
                after_fault = struck.done()
                await writer.append(records.at(count))
                count += 1
                previous_s, acknowledged_s = acknowledged_s, time.monotonic()
                longest_s = max(longest_s, acknowledged_s - previous_s)
                if after_fault and recovered_s is None:
                    recovered_s = acknowledged_s
            struck.result()
    return longest_s * 1000, count
