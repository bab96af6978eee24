"""Kafka's own producer-perf-test, which is the Java producer."""

import asyncio
import re
import subprocess
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from benchmarks.errors import BenchmarkError
from benchmarks.meter import Measurement
from benchmarks.peers import java_command
from benchmarks.processes import Children
from benchmarks.records import MIB, RECORD_BYTES, records_of

from .trial import Trial, check_length

if TYPE_CHECKING:
    from benchmarks.systems.kafka_client import KafkaTopic

TUNED = ("compression.type=lz4", "linger.ms=100", f"batch.size={MIB}", f"max.request.size={4 * MIB}")
_SUMMARY = re.compile(r"(\d+) (?:steady state )?records sent, ([\d.]+) records/sec.*99\.9th")


async def perf_test(trial: Trial, figure: str, settings: Sequence[str], share: float) -> list[Measurement]:
    """The figure is the tool's own, after a first fifth that warms its JVM up. `share` is of a bulk's bytes."""
    count, records = int(trial.scale.bulk_bytes * share) // RECORD_BYTES, records_of()
    topic = cast("KafkaTopic", await trial.create_topic())
    with tempfile.NamedTemporaryFile() as pool, Children() as children:
        pool.write(b"\n".join(records.slice(0, records.period)))
        pool.flush()
        command = java_command(topic.jars, "org.apache.kafka.tools.ProducerPerformance")
        command += ["--bootstrap-server", topic.servers, "--topic", topic.name, "--payload-file", pool.name]
        command += ["--num-records", str(count), "--warmup-records", str(count // 5), "--throughput", "-1"]
        tool = children.spawn([*command, "--command-property", "acks=all", *settings], stdout=subprocess.PIPE)
        output = (await asyncio.to_thread(tool.communicate))[0].decode()
    if tool.returncode or not (summaries := _SUMMARY.findall(output)):
        raise BenchmarkError(f"producer-perf-test failed: {output[-1000:]}")
    await check_length(topic, count)
    await topic.delete()
    return [Measurement(figure, float(summaries[-1][1]))]
