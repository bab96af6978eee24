"""What it costs to read one record at a random position."""

from benchmarks.meter import Measurement
from benchmarks.records import RECORD_BYTES, records_of
from benchmarks.systems.base import Use

from .capacity import seeks_ms
from .trial import Trial, check_length


async def seek(trial: Trial) -> list[Measurement]:
    """The log is written in bulk, so each record lies in a full batch."""
    count = trial.scale.small_log_bytes // RECORD_BYTES
    topic = await trial.quorumlog.create_topic(trial.topic_name)
    async with topic.writer(Use.BULK) as writer:
        await writer.send(records_of().slice(0, count))
    await check_length(topic, count)
    [median_ms] = await seeks_ms(trial, {topic: count})
    await topic.delete()
    return [Measurement("seek", median_ms)]
