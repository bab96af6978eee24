"""Reads entries and snapshots back from a leader's disk, for followers that are behind."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from outcome import Error, Outcome

from quorumlog.partitions.raft.core import Raft
from quorumlog.partitions.raft.effects import LoadEntries, LoadSnapshot
from quorumlog.partitions.raft.entries import Entry
from quorumlog.partitions.storage.errors import Unreadable
from quorumlog.partitions.storage.journal import Journal

from .host import Host
from .reader import JournalReader

T = TypeVar("T")

Post = Callable[[Callable[[], object]], None]


class Loader:
    """What it has read reaches the core through `post`, on the partition's task. A failure is raised there too."""

    def __init__(self, host: Host, journal: Journal, reader: JournalReader, raft: Raft, post: Post) -> None:
        self._host = host
        self._journal = journal
        self._reader = reader
        self._raft = raft
        self._post = post

    def load_entries(self, load: LoadEntries) -> None:
        job = partial(self._journal.read_entries, load.first_index, load.last_index, load.max_bytes)
        self._load(job, partial(self._raft.entries_loaded, load.follower), list[Entry]())

    def load_snapshot(self, load: LoadSnapshot) -> None:
        job = partial(self._journal.read_snapshot, load.index)
        self._load(job, partial(self._raft.snapshot_loaded, load.follower), None)

    def _load(self, job: Callable[[], T], loaded: Callable[[T], None], nothing: T) -> None:
        """A follower that returns may need entries of every partition at once, so loads take turns."""
        clock, pool, settings = self._host.clock, self._host.budget.replication, self._raft.context.settings

        def finished(result: Outcome[T]) -> None:
            if isinstance(result, Error) and isinstance(result.error, Unreadable):  # the follower has to wait
                clock.call_at(clock.now() + settings.election_timeout_s, partial(self._post, partial(loaded, nothing)))
            else:
                self._post(lambda: loaded(result.unwrap()))
            pool.give(settings.max_append_bytes)

        pool.take_then(settings.max_append_bytes, partial(self._reader.read, job, finished))
