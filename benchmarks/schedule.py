"""The order of a run: which cluster is up, and what is done on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from benchmarks.systems.roster import System
from benchmarks.workloads.roster import Workload

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    round: int
    system: System
    workload: Workload


def schedule(systems: Sequence[System], workloads: Sequence[Workload], rounds: int) -> list[list[Job]]:
    """A list of jobs for each start of a cluster. Each round begins with another system, so that drift favours none."""
    turns: list[list[Job]] = []
    for number in range(rounds):
        clusters = list(dict.fromkeys(system.cluster for system in systems))
        for cluster in _rotated(clusters, number):
            sharers = _rotated([system for system in systems if system.cluster == cluster], number)
            short = [workload for workload in workloads if not workload.long]
            turns.append([Job(number + 1, it, load) for load in short for it in sharers if it.name in load.systems])
    turns += [[Job(1, it, load)] for load in workloads if load.long for it in systems if it.name in load.systems]
    return [turn for turn in turns if turn]


def _rotated(items: list[T], steps: int) -> list[T]:
    steps %= len(items) or 1
    return items[steps:] + items[:steps]
