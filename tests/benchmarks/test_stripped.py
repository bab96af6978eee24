"""The stripped log may excuse a missed target, so it must really do what it claims."""

import asyncio
import os
import signal

import pytest

from benchmarks.records import records_of
from benchmarks.scale import QUICK
from benchmarks.systems import stripped
from benchmarks.systems.base import Use
from benchmarks.workloads.roster import WORKLOADS
from benchmarks.workloads.trial import Trial

pytestmark = pytest.mark.thorough


def test_each_of_its_workloads_reads_back_what_it_appended(tmp_path):
    workloads = [workload for workload in WORKLOADS.values() if "stripped" in workload.systems]

    async def figures():
        async with stripped.start(tmp_path) as cluster:
            return [{it.figure for it in await load.run(Trial(cluster, True, QUICK))} for load in workloads]

    assert asyncio.run(figures()) == [{figure.name for figure in it.figures} for it in workloads]


def test_append_waits_for_one_follower_and_not_for_both(tmp_path):
    value = records_of().at(0)

    async def run():
        async with stripped.start(tmp_path) as cluster:
            topic = await cluster.create_topic("t", fsync=True)
            _, first, second = cluster.pids()
            for follower in (first, second):
                os.kill(follower, signal.SIGSTOP)
                os.waitpid(follower, os.WUNTRACED)
            async with topic.writer(Use.SINGLE) as writer:
                append = asyncio.ensure_future(asyncio.to_thread(asyncio.run, writer.append(value)))
                assert not (await asyncio.wait([append], timeout=0.3))[0]
                os.kill(first, signal.SIGCONT)
                await append
            return [path.read_bytes().startswith(value) for path in topic.paths]

    assert asyncio.run(run()) == [True, True, False]
