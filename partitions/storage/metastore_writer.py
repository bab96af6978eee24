"""The metastore's one writer. All the changes that arrive during a transaction share the next."""

from collections.abc import Callable, Sequence
from functools import partial

import trio
from msgspec import Struct
from msgspec.structs import replace
from outcome import Error, Outcome

from quorumlog.partitions.raft.entries import Member
from quorumlog.protocol.ids import PartitionId

from .disk import Disk
from .errors import StorageError, disk_failure
from .metastore import Identity, Metastore, ReplicaRow
from .watermarks import Watermarks


class Vote(Struct, frozen=True):
    """A replica's new term and vote. It is dropped if that incarnation has been retired meanwhile."""

    partition: PartitionId
    incarnation: int
    term: int
    vote: Member | None


class Retirement(Struct, frozen=True):
    """Turns a replica's row into a tombstone."""

    partition: PartitionId


class IdentityUpdate(Struct, frozen=True):
    """A function from the identity, as it is when the transaction begins, to the new one."""

    update: Callable[[Identity], Identity]


Change = IdentityUpdate | ReplicaRow | Vote | Retirement


class MetastoreWriter:
    """Group commit for the metastore, on the event loop. `identity` and `rows` show only what is durable.

    `on_rows_saved` is called after each commit that changes a row, before the callbacks of that commit.
    """

    def __init__(
        self, disk: Disk, metastore: Metastore, watermarks: Watermarks, identity: Identity, rows: Sequence[ReplicaRow]
    ) -> None:
        self.identity = identity
        self.rows = {row.partition: row for row in rows}
        self.failure: StorageError | None = None
        self.on_rows_saved: Callable[[], None] = lambda: None
        self._disk = disk
        self._metastore = metastore
        self._watermarks = watermarks
        self._changes: list[Change] = []
        self._callbacks: list[Callable[[], None]] = []
        self._waiters: list[trio.Event] = []
        self._writing = False

    def submit(self, changes: Sequence[Change], done: Callable[[], None]) -> None:
        """Call `done` once the changes are durable. After a failure it is never called, so no unsaved vote is sent."""
        if self.failure is None:
            self._changes += changes
            self._callbacks.append(done)
            self._begin()

    async def commit(self, changes: Sequence[Change]) -> None:
        if self.failure is None:
            settled = trio.Event()
            self._waiters.append(settled)
            self.submit(changes, settled.set)
            try:
                await settled.wait()
            finally:
                self._waiters.remove(settled)
        if self.failure is not None:
            raise self.failure

    def fail(self, failure: StorageError) -> None:
        self.failure = self.failure or failure
        for waiter in self._waiters:
            waiter.set()

    def _begin(self) -> None:
        if self._writing or self.failure is not None or not self._callbacks:
            return
        self._writing = True
        identity, rows = self._merge(self._changes)
        callbacks = self._callbacks
        self._changes, self._callbacks = [], []
        self._disk.submit(
            partial(self._save, identity, list(rows.values())), partial(self._finish, identity, rows, callbacks)
        )

    def _save(self, identity: Identity, rows: list[ReplicaRow]) -> None:
        """The marks file gets the count second. If it went first, a crash would look like a lost commit."""
        self._metastore.save(identity, rows)
        self._watermarks.note_commits(identity.commits)

    def _merge(self, changes: list[Change]) -> tuple[Identity, dict[PartitionId, ReplicaRow]]:
        """Apply the changes to the rows as they are now, so that none undoes another that was saved while it waited."""
        identity = replace(self.identity, commits=self.identity.commits + 1)
        rows: dict[PartitionId, ReplicaRow] = {}
        for change in changes:
            if isinstance(change, IdentityUpdate):
                identity = change.update(identity)
            elif isinstance(change, ReplicaRow):
                rows[change.partition] = change
            else:
                row = rows.get(change.partition) or self.rows[change.partition]
                if isinstance(change, Retirement):
                    rows[row.partition] = replace(row, retired=True)
                elif not row.retired and row.incarnation == change.incarnation:
                    rows[row.partition] = replace(row, term=change.term, vote=change.vote)
        return identity, rows

    def _finish(
        self,
        identity: Identity,
        rows: dict[PartitionId, ReplicaRow],
        callbacks: list[Callable[[], None]],
        result: Outcome[None],
    ) -> None:
        if isinstance(result, Error):
            error = result.error
            self.fail(error if isinstance(error, StorageError) else disk_failure("write the metastore", error))
        if self.failure is not None:
            return
        self.identity = identity
        self.rows.update(rows)
        if rows:
            self.on_rows_saved()
        for done in callbacks:
            done()
        self._writing = False
        self._begin()
