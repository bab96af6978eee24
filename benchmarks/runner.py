"""Runs the jobs, one cluster at a time, and records what comes of each."""

import asyncio
import shutil
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads.capacity import GROWTH
from benchmarks.workloads.trial import Trial
from benchmarks.workloads.warm_up import warm_up

from .errors import BenchmarkError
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
class Runner:
    scale: Scale
    peers: Peers
    directory: Path
    recorder: Recorder

    def run(self, turn: Sequence[Job]) -> None:
        """A failure is recorded, and the jobs after it get a new cluster: it should not cost the rest of a long run."""
        jobs = deque(turn)
        while jobs:
            with tempfile.TemporaryDirectory(prefix="data-", dir=self.directory) as data:
                try:
                    asyncio.run(self._run_on_new_cluster(jobs, Path(data).absolute()))
                except Exception as error:
                    traceback.print_exc()
                    self._record_failure(jobs.popleft(), error, Path(data))

    async def _run_on_new_cluster(self, jobs: deque[Job], data: Path) -> None:
        """Takes each job off the queue once it has succeeded."""
        async with jobs[0].system.start(data, self.peers) as cluster:
            self.recorder.versions(cluster.versions())
            if jobs[0].system.product == "kafka" and not jobs[0].workload.spoils:
                async with asyncio.timeout(_LONG_JOB_S):
                    await warm_up(cluster, self.scale)
            while jobs:
                job = jobs[0]
                async with asyncio.timeout(_LONG_JOB_S if job.workload.long else _JOB_S):
                    measurements = await job.workload.run(Trial(cluster, job.system.fsync, self.scale))
                self.recorder.measurements(job.round, job.system.name, measurements)
                _say(job, ", ".join(f"{it.figure} {it.value:,.2f}" for it in measurements))
                jobs.popleft()
                if job.workload.spoils:
                    return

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
