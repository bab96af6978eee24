"""A system that loses, repeats, reorders or changes a record gets no figure."""

import asyncio
import json
from itertools import chain

import lz4.block
import pytest

from benchmarks.errors import VerificationError
from benchmarks.records import KIB, MIB, InOrder, check_any_order, records_of
from benchmarks.scale import QUICK
from benchmarks.systems import stripped
from benchmarks.systems.floor import Floor, FloorWriter
from benchmarks.systems.stripped import StrippedTopic
from benchmarks.workloads.roster import WORKLOADS
from benchmarks.workloads.trial import Trial

DAMAGE = {
    "lost": lambda values: values[:-1],
    "repeated": lambda values: [*values, values[-1]],
    "changed": lambda values: [*values[:-1], values[-1].replace(b"user", b"User")],
    "reordered": lambda values: [*values[:-2], values[-1], values[-2]],
}


@pytest.mark.parametrize("size_bytes", [100, 256, 4 * KIB, MIB])
def test_records_are_distinct_json_that_lz4_cannot_halve(size_bytes):
    records = records_of(size_bytes)
    values = records.slice(0, records.period)
    assert {len(value) for value in values} == {size_bytes}
    assert len(set(values)) == len(values)
    assert json.loads(values[-1])["id"] == len(values) - 1
    assert len(lz4.block.compress(b"".join(values))) > len(values) * size_bytes / 2


def test_slices_run_on_past_the_end_of_the_pool():
    records = records_of(MIB)
    assert records.slice(15, 40) == [records.at(position) for position in range(15, 55)]


@pytest.mark.parametrize("damage", DAMAGE)
def test_ordered_check_finds_damage(damage):
    values = records_of().slice(0, 10)
    check = InOrder(records_of(), 10)
    check.take(values[:5])
    with pytest.raises(VerificationError):
        check.take(DAMAGE[damage](values[5:]))
        check.finish()


@pytest.mark.parametrize("damage", ["lost", "repeated", "changed"])
def test_unordered_check_finds_all_damage_but_order(damage):
    values = records_of().slice(0, 10)
    check_any_order(values[::-1], values)
    with pytest.raises(VerificationError):
        check_any_order(DAMAGE[damage](values), values)


@pytest.mark.parametrize("damage", ["lost", "repeated", "changed"])
@pytest.mark.parametrize("workload", ["bulk", "single", "tasks"])
def test_workload_fails_on_a_system_that_damages_records(workload, damage, tmp_path, monkeypatch):
    send = FloorWriter.send
    monkeypatch.setattr(FloorWriter, "send", lambda writer, values: send(writer, DAMAGE[damage](values)))
    with pytest.raises(VerificationError):
        asyncio.run(WORKLOADS[workload].run(Trial(Floor(tmp_path), True, QUICK)))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("workload", "damage"),
    [*(("keyed", damage) for damage in DAMAGE), ("spread", "lost"), ("spread", "repeated"), ("spread", "changed")],
)
def test_keyed_workload_fails_on_a_system_that_damages_records(workload, damage, tmp_path, monkeypatch):
    lines = StrippedTopic._lines
    monkeypatch.setattr(StrippedTopic, "_lines", lambda topic, count: [DAMAGE[damage]([*chain(*lines(topic, count))])])

    async def run():
        async with stripped.start(tmp_path) as cluster:
            await WORKLOADS[workload].run(Trial(cluster, True, QUICK))

    with pytest.raises(VerificationError):
        asyncio.run(run())
