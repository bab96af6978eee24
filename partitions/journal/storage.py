"""One broker's data directory: its identity, the replicas that it holds, and what their journals share."""

import re
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import PurePath

import outcome
import trio
from msgspec import Struct
from msgspec.structs import replace

from ...protocol.ids import PartitionId
from ..clock import Clock
from ..disk import Disk, run_job
from ..raft.entries import Entry, Member, Snapshot
from .directory import ReplicaDirectory
from .errors import Damaged, StorageError, disk_failure
from .file_cache import FileCache
from .journal import Journal, Recovered
from .marks import Mark, Marks
from .metastore import Founding, Identity, Metastore, ReplicaRow
from .metastore_writer import MetastoreWriter, Retirement, Vote
from .recovery import Recovery
from .sidecars import Sidecars

_MARKS = "marks"
_REPLICAS = "replicas"
_REPLICA_NAME = re.compile(r"[0-9a-f]{32}-[0-9]+-[0-9a-f]{16}")
_MARKS_SYNC_INTERVAL_S = 0.08  # with time for the sync itself, a mark is durable within 100 ms
_CREATION_JOBS = 8  # a file system commits syncs that overlap together


class NewReplica(Struct, frozen=True):
    partition: PartitionId
    incarnation: int
    version: int
    start: Snapshot


class Storage:
    """Made by `open`. A replica exists from the commit of its row until the commit of its retirement."""

    def __init__(self, disk: Disk, metastore: Metastore, root: PurePath, broker: int, disk_id: str) -> None:
        self._disk = disk
        self._metastore = metastore
        self._replicas_path = root / _REPLICAS
        self._files = FileCache(disk)
        self._sidecars = Sidecars(disk)
        with ExitStack() as cleanup, _explaining(f"open the data directory {root}"):
            cleanup.callback(metastore.close)
            identity, rows = metastore.load()
            if identity is not None and identity.broker != broker:
                raise StorageError(
                    f"{root} belongs to broker {identity.broker}, and this is broker {broker}:"
                    f" start it with id {identity.broker}, or give it a data directory of its own"
                )
            if identity is None:
                disk.make_directory(root)
                # Whoever made it may have been killed before syncing it. A parent that is closed to us is not our work.
                with suppress(PermissionError):
                    disk.sync_directory(root.parent)
            disk.make_directory(self._replicas_path)
            names = disk.names(self._replicas_path)
            if identity is None and (names or rows):
                raise Damaged(f"{root} holds replicas, and its metastore is missing or has lost the broker's identity")
            self._marks = Marks.open(disk, root / _MARKS, [row for row in rows if not row.retired])
            cleanup.enter_context(closing(self._marks))
            disk.sync_directory(root)
            if identity is None:
                identity = Identity(broker, disk_id)
                metastore.save(identity, [])
            known = {_directory_name(row): row for row in rows}
            unfinished = [name for name in names if name not in known and self._is_unfinished(name)]
            self._destroy([*unfinished, *(name for name in names if name in known and known[name].retired)])
            self.strays = [self._replicas_path / name for name in names if name not in known and name not in unfinished]
            # A metastore that has lost its newest rows leaves these. They may be the only copy of their records.
            self._orphans = {path.name for path in self.strays if self._has_entries(path)}
            cleanup.pop_all()
        self._writer = MetastoreWriter(disk, metastore, identity, rows)

    @classmethod
    async def open(cls, disk: Disk, metastore: Metastore, root: PurePath, broker: int, disk_id: str) -> "Storage":
        """`disk_id` is used only if the directory is new. If this fails, it closes the metastore."""
        return await run_job(disk, partial(cls, disk, metastore, root, broker, disk_id))

    @property
    def identity(self) -> Identity:
        return self._writer.identity

    @property
    def replicas(self) -> dict[PartitionId, ReplicaRow]:
        """The rows as they are on disk, retired ones included. A vote shows here just before its `done` is called."""
        return self._writer.rows

    async def save_founding(self, founding: Founding) -> None:
        await self._writer.commit([replace(self.identity, founding=founding)])

    def save_vote(self, partition: PartitionId, term: int, vote: Member | None, done: Callable[[], None]) -> None:
        """`done` runs once it is durable, or once it is moot because the replica has been retired."""
        self._writer.submit([Vote(partition, self.replicas[partition].incarnation, term, vote)], done)

    def is_orphaned(self, new: NewReplica) -> bool:
        """Whether this replica has lived here before, and the metastore has forgotten it. It cannot be made again."""
        return _directory_name(new) in self._orphans

    async def create_replicas(self, wanted: Sequence[NewReplica]) -> list[ReplicaRow]:
        """All or none. Their files are durable before their rows commit, so a row's missing file is always damage."""
        if not wanted:
            return []
        self._check_new(wanted)
        taken = {row.slot for row in self.replicas.values() if not row.retired}
        free_slots = (slot for slot in count() if slot not in taken)
        rows = [ReplicaRow(new.partition, new.incarnation, new.version, next(free_slots)) for new in wanted]
        starts = [(row, new.start) for row, new in zip(rows, wanted, strict=True)]
        shares = [starts[job::_CREATION_JOBS] for job in range(min(_CREATION_JOBS, len(starts)))]
        with _explaining(f"create replicas in {self._replicas_path}"):
            # A new row replaces a retired one, which is all that says that its files, if any are left, may be deleted.
            if replaced := [_directory_name(old) for row in rows if (old := self.replicas.get(row.partition))]:
                await run_job(self._disk, partial(self._destroy, replaced))
            await _run_jobs(self._disk, [partial(self._create_directories, share) for share in shares])
            await run_job(self._disk, partial(self._finish_creating, starts))
        await self._writer.commit(rows)
        if self.strays:
            names = {_directory_name(row) for row in rows}
            self.strays = [path for path in self.strays if path.name not in names]
        return rows

    async def retire_replicas(self, partitions: Sequence[PartitionId]) -> None:
        """Their journals must be closed. If deleting their files fails or is cut short, `open` finishes it."""
        rows = [row for partition in dict.fromkeys(partitions) if not (row := self.replicas[partition]).retired]
        if rows:
            await self._writer.commit([Retirement(row.partition) for row in rows])
            with _explaining(f"delete replicas in {self._replicas_path}"):
                await run_job(self._disk, partial(self._destroy, [_directory_name(row) for row in rows]))

    def open_journal(
        self,
        row: ReplicaRow,
        restore: Callable[[Snapshot], None],
        replay: Callable[[Entry], None],
        lost: Container[int] = (),
    ) -> tuple[Journal, Recovered]:
        """Blocks. Calls `restore` with the newest snapshot, then `replay` with each committed entry after it."""
        return Recovery(self._directory(row), self._sidecars, self._marks.slot(row), lost).run(restore, replay)

    def files_of(self, row: ReplicaRow) -> tuple[ReplicaDirectory, Mark]:
        """To read from, whether or not its journal is open."""
        return self._directory(row), self._marks.slot(row).mark

    async def run(self, clock: Clock) -> None:
        """Sync the marks as they change. Raises StorageError once the broker can no longer keep its promises."""
        while (failure := self._writer.failure or self._marks.failure) is None:
            next_sync_s = clock.now() + _MARKS_SYNC_INTERVAL_S
            if self._marks.changed:
                try:
                    with _explaining("sync the marks"):
                        await run_job(self._disk, self._marks.sync)
                except StorageError as error:
                    failure = error
                    break
            await clock.sleep_until(next_sync_s)
        self._writer.fail(failure)
        raise failure

    def close(self) -> None:
        """Blocks."""
        with closing(self._metastore), closing(self._files):
            self._marks.close()

    def _check_new(self, wanted: Sequence[NewReplica]) -> None:
        if len({new.partition for new in wanted}) < len(wanted):
            raise ValueError("a broker holds one replica of a partition, and two were asked for")
        for new in wanted:
            if self.is_orphaned(new):
                raise Damaged(f"{self._replicas_path / _directory_name(new)} has entries, and no row in the metastore")
            old = self.replicas.get(new.partition)
            if old is not None and not old.retired:
                raise ValueError(f"there is a replica of {new.partition} already: retire it first")
            if old is not None and old.incarnation == new.incarnation:
                raise ValueError(f"incarnation {new.incarnation} of {new.partition} was retired, and cannot return")

    def _is_unfinished(self, name: str) -> bool:
        """Whether a directory without a row is what a crash left of a creation, which may never be asked for again."""
        directory = ReplicaDirectory(self._disk, self._files, self._replicas_path / name)
        try:
            return bool(_REPLICA_NAME.fullmatch(name)) and directory.is_as_created()
        except (NotADirectoryError, PermissionError):
            return False

    def _has_entries(self, path: PurePath) -> bool:
        try:
            return ReplicaDirectory(self._disk, self._files, path).has_entries()
        except (NotADirectoryError, PermissionError):  # not ours, such as lost+found
            return False

    def _create_directories(self, starts: list[tuple[ReplicaRow, Snapshot]]) -> None:
        for row, start in starts:
            self._directory(row).create(start)

    def _finish_creating(self, starts: list[tuple[ReplicaRow, Snapshot]]) -> None:
        self._disk.sync_directory(self._replicas_path)
        for row, start in starts:
            self._marks.assign(row, start.index)
        self._marks.sync()

    def _destroy(self, names: list[str]) -> None:
        present = set(self._disk.names(self._replicas_path))
        for name in names:
            if name in present:
                ReplicaDirectory(self._disk, self._files, self._replicas_path / name).destroy()
        self._disk.sync_directory(self._replicas_path)

    def _directory(self, row: ReplicaRow) -> ReplicaDirectory:
        return ReplicaDirectory(self._disk, self._files, self._replicas_path / _directory_name(row))


def _directory_name(row: ReplicaRow | NewReplica) -> str:
    return f"{row.partition}-{row.incarnation:016x}"


@contextmanager
def _explaining(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise disk_failure(action, error) from error


async def _run_jobs(disk: Disk, jobs: list[Callable[[], None]]) -> None:
    """Wait for all of them even if one fails, so that a second attempt never overlaps the first."""
    results: list[outcome.Outcome[None]] = []
    finished = trio.Event()

    def done(result: outcome.Outcome[None]) -> None:
        results.append(result)
        if len(results) == len(jobs):
            finished.set()

    for job in jobs:
        disk.submit(job, done)
    await finished.wait()
    for result in results:
        result.unwrap()
