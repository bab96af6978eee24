"""What it costs to read one key's records, as a topic that indexes its keys grows."""

import random
import time

from benchmarks.errors import VerificationError
from benchmarks.meter import Measurement
from benchmarks.records import records_of
from benchmarks.systems.quorumlog import QuorumlogTopic

from .capacity import GROWTH
from .trial import Trial, check_length, percentile_ms

RECORDS_PER_KEY = 10


async def streams(trial: Trial) -> list[Measurement]:
    """The topic grows by blocks. Each block has keys of its own, which take turns, so a key's records lie far apart."""
    topic = await trial.quorumlog.create_topic(trial.topic_name, index_keys=True)
    keys = trial.scale.stream_keys
    measurements = []
    for size, blocks in (("small", range(1)), ("large", range(1, GROWTH))):
        async with topic.client() as client, client.producer(topic.name) as producer:
            for block in blocks:
                values = records_of().slice(block * keys * RECORDS_PER_KEY, keys * RECORDS_PER_KEY)
                for offset, value in enumerate(values):
                    await producer.send(value, key=_key(block, offset % keys))
        measurements.append(Measurement(f"{size}_stream", await _read_ms(trial, topic, blocks.stop)))
    await check_length(topic, GROWTH * keys * RECORDS_PER_KEY)
    await topic.delete()
    return measurements


async def _read_ms(trial: Trial, topic: QuorumlogTopic, blocks: int) -> float:
    """The median time to read all the records of a random key."""
    keys = trial.scale.stream_keys
    durations_s = []
    async with topic.client() as client:
        for drawn in random.Random(0).sample(range(blocks * keys), trial.scale.seeks):
            block, number = divmod(drawn, keys)
            began_s = time.monotonic()
            found = [record.value async for record in client.read(topic.name, key=_key(block, number))]
            durations_s.append(time.monotonic() - began_s)
            first = block * keys * RECORDS_PER_KEY + number
            if found != [records_of().at(first + turn * keys) for turn in range(RECORDS_PER_KEY)]:
                raise VerificationError(f"the key {_key(block, number)!r} does not have the records appended with it")
    return percentile_ms(durations_s, 50)


def _key(block: int, number: int) -> bytes:
    return b"order-%d-%d" % (number, block)
