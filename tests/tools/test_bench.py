import json
from types import SimpleNamespace

import anyio
import lz4.block
import pytest

from quorumlog import Ack, QuorumlogError
from quorumlog.tools.bench import MIN_RECORD_BYTES, make_values, measure, percentile_ms


class ListClient:
    """Keeps one partition in a list, and reads back what `damage` makes of it."""

    def __init__(self, damage):
        self.values = []
        self.damage = damage

    async def positions(self, topic):
        pass

    async def append_batch(self, topic, values, partition):
        self.values += values
        return Ack(partition, len(self.values) - len(values), len(values))

    async def append(self, topic, value, partition):
        return await self.append_batch(topic, [value], partition)

    def read(self, topic, partition):
        return self

    async def batches(self):
        yield [SimpleNamespace(value=value) for value in self.damage(self.values)]


@pytest.mark.parametrize("size", [MIN_RECORD_BYTES, 64, 256, 5000])
def test_values_are_distinct_json_of_the_size_that_lz4_cannot_halve(size):
    values = make_values(1000, size)
    assert {len(value) for value in values} == {size}
    assert len({next(iter(json.loads(value))) for value in values}) == 1000
    assert len(lz4.block.compress(b"".join(values))) > 1000 * size / 2


def test_percentiles_are_measured_values():
    latencies_s = [n / 1000 for n in range(200, 0, -1)]
    assert (percentile_ms(latencies_s, 50), percentile_ms(latencies_s, 99)) == (100, 198)
    assert percentile_ms([0.003], 99) == 3


def test_intact_log_passes_verification():
    assert anyio.run(measure, ListClient(list), "t", 1, make_values(3000, 256)).total.records == 3000


@pytest.mark.parametrize(
    "damage",
    [lambda v: v[:-1], lambda v: v + v[-1:], lambda v: [*v[:-1], b"other"], lambda v: [v[1], v[0], *v[2:]]],
    ids=["lost", "doubled", "changed", "reordered"],
)
def test_damaged_log_fails_verification(damage):
    with pytest.raises(QuorumlogError, match="verification failed on t/0"):
        anyio.run(measure, ListClient(damage), "t", 1, make_values(3000, 256))
