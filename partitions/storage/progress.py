"""Detects a data directory that has been replaced by an older copy of itself, such as a snapshot of its machine.

The metastore counts its commits, and peers remember the highest count that they have seen. An older copy has a lower
count, but only until it has run for a while. So each start of the broker also begins a run with a random id. The copy
reaches the remembered count in a different run from the original, which gives it away.
"""

from msgspec import Struct

MAX_RUNS = 32  # that a directory remembers


class Run(Struct, frozen=True, array_like=True):
    """One start of the broker, and the metastore's count of commits at that time."""

    id: int
    first_commit: int


class Sighting(Struct, frozen=True, array_like=True):
    """The furthest that a peer's data directory has been seen to get."""

    broker: int
    disk_id: str
    run_id: int
    commits: int


class Progress(Struct, frozen=True, array_like=True):
    """What a broker tells its peers about its own data directory."""

    disk_id: str
    runs: tuple[Run, ...]  # oldest first
    commits: int

    def sighting(self, broker: int) -> Sighting:
        return Sighting(broker, self.disk_id, self.runs[-1].id if self.runs else 0, self.commits)

    def contradicts(self, seen: Sighting) -> bool:
        """Whether a peer saw the directory at a point that this copy never passed. Forgotten runs count as no."""
        run_id = next((run.id for run in reversed(self.runs) if run.first_commit <= seen.commits), seen.run_id)
        return seen.disk_id == self.disk_id and (seen.commits > self.commits or seen.run_id != run_id)
