"""Every run's measurements, in SQLite."""

import json
import os
import platform
from contextlib import closing
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from typing import cast

import psutil
from sqlite_utils import Database

from .errors import BenchmarkError
from .meter import Measurement
from .scale import Scale

MISSING = "missing"
FAILED = "failed"


@dataclass(frozen=True)
class Problem:
    """A system that is missing, which has no workload, or a workload that failed on a system."""

    kind: str
    system: str
    workload: str | None
    reason: str


@dataclass(frozen=True)
class Run:
    id: int
    started: str
    command: str
    machine: str
    scale: Scale
    versions: dict[str, str]
    rounds: dict[tuple[str, str], list[Measurement]]  # by system and figure
    problems: list[Problem]

    def values(self, system: str, figure: str) -> list[float]:
        return [measurement.value for measurement in self.rounds.get((system, figure), [])]

    def median(self, system: str, figure: str) -> float | None:
        values = self.values(system, figure)
        return median(values) if values else None

    def problem(self, system: str, workload: str) -> str | None:
        """MISSING or FAILED. One failed round spoils the others, whose median would flatter."""
        return next((it.kind for it in self.problems if it.system == system and it.workload in (None, workload)), None)


class Recorder:
    """Writes as the run goes, so that an interrupted one keeps what it had."""

    def __init__(self, database: Database, command: str, scale: Scale) -> None:
        self._database = database
        started = datetime.now(UTC).isoformat(timespec="seconds")
        row = {"started": started, "command": command, "machine": _describe_machine(), "scale": asdict(scale)}
        self.run_id = cast(int, database.table("runs").insert(row, pk="id").last_pk)
        self.versions({"python": platform.python_version()})

    def versions(self, versions: dict[str, str]) -> None:
        rows = [{"run": self.run_id, "name": name, "version": version} for name, version in versions.items()]
        self._database.table("versions").upsert_all(rows, pk=("run", "name"))

    def measurements(self, round_number: int, system: str, measurements: list[Measurement]) -> None:
        rows = [{"run": self.run_id, "round": round_number, "system": system} | asdict(it) for it in measurements]
        numbers = dict.fromkeys(("value", "client_cpu", "thread_cpu", "brokers_cpu"), float)
        self._database.table("measurements").insert_all(rows, columns=numbers)

    def problem(self, problem: Problem) -> None:
        self._database.table("problems").insert({"run": self.run_id} | asdict(problem))


def load_run(path: Path, run_id: int | None = None) -> Run:
    """The latest, unless one is named."""
    if not path.is_file():
        raise BenchmarkError(f"there are no results at {path}; run the benchmark first")
    with closing(Database(path)) as database:
        runs = {row["id"]: row for row in database.table("runs").rows_where()}
        row = runs.get(max(runs, default=0) if run_id is None else run_id)
        if row is None:
            raise BenchmarkError(f"{path} has no such run; it has {', '.join(map(str, runs)) or 'none'}")
        versions, measurements, problems = (
            list(database.table(name).rows_where("run = ?", [row["id"]], order_by="rowid"))
            for name in ("versions", "measurements", "problems")
        )
    rounds: dict[tuple[str, str], list[Measurement]] = {}
    for it in measurements:
        measurement = Measurement(it["figure"], it["value"], it["client_cpu"], it["thread_cpu"], it["brokers_cpu"])
        rounds.setdefault((it["system"], it["figure"]), []).append(measurement)
    return Run(
        id=row["id"],
        started=row["started"],
        command=row["command"],
        machine=row["machine"],
        scale=Scale(**json.loads(row["scale"])),
        versions={it["name"]: it["version"] for it in versions},
        rounds=rounds,
        problems=[Problem(it["kind"], it["system"], it["workload"], it["reason"]) for it in problems],
    )


def _describe_machine() -> str:
    memory_gib = psutil.virtual_memory().total / 2**30
    size = f"{os.cpu_count()} cores, {memory_gib:.0f} GiB"
    return f"{platform.system()} {platform.machine()}, {size}, load {os.getloadavg()[0]:.1f} at the start"
