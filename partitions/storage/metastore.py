"""The metastore seam: who this broker is, which replicas it holds, and the term and vote of each."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from quorumlog.partitions.raft.entries import Member
from quorumlog.protocol.features import FeatureNames
from quorumlog.protocol.ids import PartitionId

from .progress import Run, Sighting


class Peer(Struct, frozen=True):
    broker: int
    disk_id: str
    address: str
    priority: int


class Founding(Struct, frozen=True):
    cluster_id: str
    founders: tuple[Peer, ...]


class Identity(Struct, frozen=True):
    broker: int
    disk_id: str
    founding: Founding | None = None
    peers: tuple[Peer, ...] = ()  # the cluster's brokers as last known, for finding them without a catalog
    fenced: tuple[str, ...] = ()  # the disk ids of brokers that have been removed
    commits: int = 0  # counts the metastore's. The marks file has a copy, which shows if the newest go missing.
    features: FeatureNames = ()  # those that are on in the cluster, as last known
    runs: tuple[Run, ...] = ()  # the broker's latest starts
    sightings: tuple[Sighting, ...] = ()  # of each data directory that a peer has run on
    rollback: str | None = None  # how this directory is known to be an older copy, until it has taken a new disk id


class ReplicaRow(Struct, frozen=True):
    """One for each partition. A retired row stays as a tombstone, so that its member can never be made again."""

    partition: PartitionId
    incarnation: int  # 63 bits
    version: int  # the catalog's; storage only keeps it
    slot: int  # in the marks file
    term: int = 0
    vote: Member | None = None
    retired: bool = False


class Metastore(Protocol):
    """Every method blocks, so it is called from a disk job."""

    def load(self) -> tuple[Identity | None, list[ReplicaRow]]:
        """Rows come in the order of their partitions."""

    def save(self, identity: Identity | None, rows: Sequence[ReplicaRow]) -> None:
        """Atomic and durable. Each row replaces its partition's, and an identity of None keeps the saved one."""

    def set_aside(self) -> None:
        """After `load` has raised Damaged: keep what is there under another name, and begin again empty."""

    def close(self) -> None: ...
