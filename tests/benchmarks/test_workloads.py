import asyncio
from dataclasses import replace

import pytest

from benchmarks.peers import Peers
from benchmarks.scale import QUICK
from benchmarks.systems.roster import SYSTEMS
from benchmarks.workloads.roster import WORKLOADS
from benchmarks.workloads.trial import Trial

TINY = replace(QUICK, main_s=0.02, bulk_bytes=1_100_000, calm_s=0.02, small_log_bytes=100_000)


@pytest.mark.thorough
def test_every_workload_verifies_and_gives_its_figures_on_quorumlog(tmp_path):
    workloads = [workload for workload in WORKLOADS.values() if "quorumlog" in workload.systems]

    # One cluster for all, because starting brokers is most of the time that this takes.
    async def figures():
        found = {}
        async with SYSTEMS["quorumlog"].start(tmp_path, Peers(tmp_path)) as cluster:
            for workload in workloads:
                cluster.brokers.start(*set(cluster.brokers.ids) - set(cluster.brokers.running()))
                found[workload.name] = {it.figure for it in await workload.run(Trial(cluster, True, TINY))}
        return found

    assert asyncio.run(figures()) == {it.name: {figure.name for figure in it.figures} for it in workloads}
