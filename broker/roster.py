"""Keeps this broker's own list of its peers, of those that are shut out and of the features that are on, on its disk.

The catalog is reached through links, so links cannot wait for the catalog: they start from this copy, which then
follows the catalog.
"""

import logging
from collections.abc import Iterable, Iterator

import trio

from ..partitions.journal.errors import StorageError
from ..partitions.journal.storage import Storage
from ..partitions.problems import NOTICE
from ..protocol.cluster import Problem
from ..protocol.features import FEATURES
from .catalog.catalog import Catalog
from .directory import Directory
from .peers.mesh import Mesh

_NAMED = 3  # topics in one message

logger = logging.getLogger(__name__)


class Removed(StorageError):
    def __init__(self, broker: int) -> None:
        super().__init__(
            f"broker {broker} has been removed from its cluster, and cannot return with this data directory:"
            " to add the machine again, start it on an empty one"
        )


class Roster:
    def __init__(self, catalog: Catalog, directory: Directory, mesh: Mesh, storage: Storage) -> None:
        self._catalog = catalog
        self._directory = directory
        self._mesh = mesh
        self._storage = storage
        self._revision = 0
        self._saved = storage.identity.peers, storage.identity.fenced, storage.identity.features
        self._was_in_touch = False
        self._dismissed = trio.Event()
        catalog.watchers.append(self._follow_catalog)
        mesh.on_dismissed = lambda: self.fence([storage.identity.disk_id])

    async def wait_until_removed(self) -> None:
        """Returns if this broker has handed its replicas over and left. Raises Removed if it was shut out."""
        await self._dismissed.wait()
        if not self._was_in_touch:
            raise Removed(self._directory.me)
        logger.warning("broker %d has left the cluster, and its data directory may be deleted", self._directory.me)

    def problems(self) -> Iterator[Problem]:
        if self._catalog.leading and not self._directory.features.issuperset(FEATURES):
            awaited = [n for n in self._catalog.brokers if self._mesh.common_features([n]) != set(FEATURES)]
            if awaited:
                message = f"new features are off until brokers {awaited} run the new version"
                yield Problem("upgrading", NOTICE, message, "upgrade and start each, or remove one that is gone")
        state = self._catalog.state
        if self._catalog.leading and len(state.staying) > 1:
            unnamed = (it for it in state.topics.values() if not it.deleting and not state.replicas_named.get(it.id))
            if single := sorted(it.name for it in unnamed if it.describe().replicas == 1):
                names = ", ".join(single[:_NAMED]) + f" and {len(single) - _NAMED} more" * (len(single) > _NAMED)
                message = f"the cluster has {len(state.staying)} brokers, and only one copy of {names}"
                cure = "ask for more with `quorumlog topic alter TOPIC --replicas N`, or for 1 if that is meant"
                yield Problem("single_copy", NOTICE, message, cure)

    def fence(self, disk_ids: Iterable[str]) -> None:
        """Refuse the brokers that have these data directories, from now on and after any restart."""
        directory = self._directory
        directory.fenced.update(dict.fromkeys(disk_ids))
        for peer in [peer for peer in directory.known.values() if peer.disk_id in directory.fenced]:
            del directory.known[peer.broker]
        if self._storage.identity.disk_id in directory.fenced:
            directory.known.clear()
        self._mesh.follow_directory()
        peers = tuple(peer for _, peer in sorted(directory.known.items()))
        roster = peers, tuple(directory.fenced), tuple(sorted(directory.features))
        if roster != self._saved:
            self._saved = roster
            self._storage.save_roster(*roster, self._check_dismissed)

    def _follow_catalog(self) -> None:
        state, directory = self._catalog.state, self._directory
        if state.revision == self._revision:
            return
        self._revision = state.revision
        directory.features.update(state.features)
        self._was_in_touch |= directory.me in state.departing and len(directory.present) > 1
        for broker in state.removed.values():
            if broker not in state.brokers and broker not in directory.present:
                directory.known.pop(broker, None)
        # The catalog here may be far behind, so what a broker says of itself comes first.
        for entry in (state.brokers | directory.present).values():
            if entry.disk_id not in directory.fenced:
                directory.known[entry.id] = entry.peer
        self.fence(state.removed)

    def _check_dismissed(self) -> None:
        if self._storage.identity.disk_id in self._storage.identity.fenced:
            self._dismissed.set()
