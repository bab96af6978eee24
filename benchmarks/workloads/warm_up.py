"""Untimed work that lets a JVM compile the paths that will be timed."""

from dataclasses import replace

from benchmarks.records import RECORD_BYTES, records_of
from benchmarks.scale import Scale
from benchmarks.systems.base import Cluster, Use

from . import keyed, latency, throughput
from .trial import Trial

_FSYNC_BY_CYCLE = (True, False, False, False, False)


async def warm_up(cluster: Cluster, scale: Scale) -> None:
    """By count and not by time, as the compiler goes: Kafka's latency falls tenfold over its first 20,000 requests."""
    if not scale.jvm_warm_up_appends:
        return
    brief = replace(scale, main_s=0.5)
    await keyed.keyed(Trial(cluster, False, replace(scale, main_s=1)))
    await keyed.spread(Trial(cluster, False, scale))
    for fsync in _FSYNC_BY_CYCLE:
        # The others come first: a path that is new to compiled code has it thrown away and compiled again.
        await throughput.bulk(Trial(cluster, fsync, replace(scale, main_s=1)), RECORD_BYTES)
        await throughput.tasks(Trial(cluster, fsync, brief))
        await latency.paced(Trial(cluster, fsync, brief))
        topic = await Trial(cluster, fsync, brief).create_topic()
        async with topic.writer(Use.SINGLE) as writer:
            for value in records_of().slice(0, scale.jvm_warm_up_appends // len(_FSYNC_BY_CYCLE)):
                await writer.append(value)
        await topic.delete()
