"""How far a data directory has got, in a form that shows if an older copy of it is put back.

The metastore counts its commits, and a copy has a lower count than the original reached. But a copy that runs catches
up. So each start of the broker also begins a run with a random id, and the copy's runs differ from the original's.
"""

from msgspec import Struct

MAX_RUNS = 32  # that a directory remembers


class Run(Struct, frozen=True, array_like=True):
    id: int
    first_commit: int


class Sighting(Struct, frozen=True, array_like=True):
    """The furthest that a peer's data directory has been seen to get."""

    broker: int
    disk_id: str
    run_id: int
    commits: int


class Progress(Struct, frozen=True, array_like=True):
    disk_id: str
    runs: tuple[Run, ...]  # oldest first
    commits: int

    def sighting(self, broker: int) -> Sighting:
        return Sighting(broker, self.disk_id, self.runs[-1].id if self.runs else 0, self.commits)

    def contradicts(self, seen: Sighting) -> bool:
        """Whether the directory was seen at a point that it has not been through. Of forgotten runs, nobody knows."""
        run_id = next((run.id for run in reversed(self.runs) if run.first_commit <= seen.commits), seen.run_id)
        return seen.disk_id == self.disk_id and (seen.commits > self.commits or seen.run_id != run_id)
