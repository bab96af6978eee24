"""Runs the jobs, one cluster at a time, and records what comes of each."""

import asyncio
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.systems.base import Cluster
from benchmarks.workloads.capacity import GROWTH
from benchmarks.workloads.trial import Trial
from benchmarks.workloads.warm_up import warm_up

from .errors import BenchmarkError
from .meter import Measurement, forget_peak_memory, peak_memory_mb
from .peers import Peers
from .results import FAILED, Problem, Recorder
from .scale import Scale
from .schedule import Job

_JOB_S = 180
_LONG_JOB_S = 1800


def check_disk(directory: Path, turns: Sequence[Sequence[Job]], scale: Scale) -> None:
    grows = any(job.workload.name == "growth" for turn in turns for job in turn)
    # A deleted topic can linger while the next is written. There are three replicas, and a quarter to spare.
    needed_bytes = max(2 * scale.bulk_bytes, GROWTH * scale.small_log_bytes if grows else 0) * 3 * 1.25
    if (free_bytes := shutil.disk_usage(directory).free) < needed_bytes:
        raise BenchmarkError(
            f"the run needs {needed_bytes / 1e9:.1f} GB and {directory} has {free_bytes / 1e9:.1f} GB free; "
            "use another --out, or --quick"
        )


@dataclass
class _Site:
    """A folder, and the cluster in it once that has started."""

    data: Path
    stack: AsyncExitStack  # ends the brokers, and then deletes the folder
    cluster: Cluster | None = None


@dataclass
class Runner:
    scale: Scale
    peers: Peers
    directory: Path
    recorder: Recorder
    keep_kafka: bool = False  # idle between its turns, which saves a start and a warm-up in each round
    _sites: dict[str, _Site] = field(default_factory=dict)  # by the name of the cluster

    async def run(self, turns: Sequence[Sequence[Job]]) -> None:
        try:
            for turn in turns:
                for job in turn:
                    await self._attempt(job)
                if not (self.keep_kafka and turn[0].system.cluster == "kafka"):
                    await self._clear(turn[0].system.cluster)
        finally:
            for name in list(self._sites):
                await self._clear(name)

    async def _attempt(self, job: Job) -> None:
        """A failure is recorded, and the jobs after it get a new cluster: it should not cost the rest of a long run."""
        name = job.system.cluster
        if name not in self._sites:
            stack = AsyncExitStack()
            data = stack.enter_context(tempfile.TemporaryDirectory(prefix="data-", dir=self.directory))
            self._sites[name] = _Site(Path(data).absolute(), stack)
        site = self._sites[name]
        try:
            site.cluster = site.cluster or await self._start(job, site)
            await self._measure(job, site.cluster)
            if not job.workload.spoils:
                return
        except Exception as error:
            traceback.print_exc()
            self._record_failure(job, error, site.data)
        await self._clear(name)

    async def _start(self, job: Job, site: _Site) -> Cluster:
        cluster = await site.stack.enter_async_context(job.system.start(site.data, self.peers))
        self.recorder.versions(cluster.versions())
        if job.system.product == "kafka" and not job.workload.spoils:
            async with asyncio.timeout(_LONG_JOB_S):
                await warm_up(cluster, self.scale)
            print(f"{time.strftime('%X')} kafka is warm", file=sys.stderr)
        return cluster

    async def _measure(self, job: Job, cluster: Cluster) -> None:
        forget_peak_memory(cluster.pids())
        async with asyncio.timeout(_LONG_JOB_S if job.workload.long else _JOB_S):
            measurements = await job.workload.run(Trial(cluster, job.system.fsync, self.scale))
        if cluster.pids() and not job.workload.spoils:
            measurements.append(Measurement(job.workload.memory.name, max(map(peak_memory_mb, cluster.pids()))))
        self.recorder.measurements(job.round, job.system.name, measurements)
        _say(job, ", ".join(f"{it.figure} {it.value:,.2f}" for it in measurements))

    async def _clear(self, name: str) -> None:
        if site := self._sites.pop(name, None):
            await site.stack.aclose()

    def _record_failure(self, job: Job, error: Exception, data: Path) -> None:
        logs = self.directory / f"run-{self.recorder.run_id}-{job.system.name}-{job.workload.name}-{job.round}"
        logs.mkdir(exist_ok=True)
        for log_file in data.glob("broker-*.log"):
            shutil.copy(log_file, logs)
        reason = f"round {job.round}: {error!r}"
        self.recorder.problem(Problem(FAILED, job.system.name, job.workload.name, reason))
        _say(job, f"failed; the brokers' logs are in {logs}")


def _say(job: Job, what: str) -> None:
    print(f"{time.strftime('%X')} round {job.round} {job.system.name} {job.workload.name}: {what}", file=sys.stderr)
