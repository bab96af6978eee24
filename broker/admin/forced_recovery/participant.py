"""One broker's part in `cluster force-recover`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from quorumlog.broker.catalog.catalog import Catalog
from quorumlog.broker.catalog.state import CatalogState
from quorumlog.broker.hosting.replicas import HostedReplicas
from quorumlog.broker.membership.peer_list import PeerList
from quorumlog.broker.peers.cluster_view import ClusterView
from quorumlog.broker.peers.recovery_wire import (
    RecoveryAction,
    RecoveryOrder,
    RecoveryQuery,
    RecoveryReply,
    ReplicaCopy,
)
from quorumlog.broker.peers.registry import ReplicaRegistry
from quorumlog.partitions.raft.entries import Configuration, Member
from quorumlog.partitions.replica.supervisor import Supervisor
from quorumlog.partitions.replica.system_partition import SystemPartition
from quorumlog.partitions.storage.replica_store import SetAsideReplica
from quorumlog.partitions.storage.storage import Storage
from quorumlog.protocol.cluster import Problem
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.membership import label_of
from quorumlog.runtime.problems import NOTICE

from .epochs import Epochs


@dataclass(eq=False, repr=False)
class RecoveryParticipant:
    """Tells the directing broker which replicas this one holds, and carries out its orders."""

    _catalog: Catalog
    _registry: ReplicaRegistry
    _system: list[SystemPartition[Any]]
    _replicas: HostedReplicas
    _peer_list: PeerList
    _cluster_view: ClusterView
    _storage: Storage
    _epochs: Epochs

    def __post_init__(self) -> None:
        self._reinstated: set[PartitionId] = set()  # a copy that is aside again after this could not be read

    def answer_query(self, query: RecoveryQuery) -> RecoveryReply:
        if query.fence:
            self._peer_list.fence(query.fence)
        supervisors = list(self._registry.values())
        copies = {it.id: copy for it in supervisors if (copy := self._describe(it))}
        for order in query.orders:
            if copies.get(order.copy.partition) == order.copy:
                self._execute(order)
        opening = next((it.problem for it in supervisors if it.id not in copies), "")
        if not opening and not self._replicas.settled:
            opening = f"broker {self._cluster_view.me} is making or closing replicas"
        state, fenced = self._catalog.state, list(self._storage.identity.fenced)
        disk_ids = [*(entry.disk_id for entry in state.brokers.values()), *state.replaced]
        in_touch, renewing = self._cluster_view.alive(), bool(self._replicas.lost())
        held, finishing = [*copies.values()], self._finish()
        return RecoveryReply(query.id, in_touch, fenced, state.revision, opening, renewing, held, disk_ids, finishing)

    def _finish(self) -> str:
        """Take each recovered partition to its next step. Returns why one is not done yet, or nothing if all are."""
        led = (it for it in self._replicas.all_running() if it.leading or it.configuration.voters == (it.me,))
        reasons = [refusal.message for it in led if (refusal := self._epochs.advance(it))]
        return reasons[0] if reasons else ""

    def _execute(self, order: RecoveryOrder) -> None:
        partition = order.copy.partition
        system = next((it for it in self._system if it.id == partition), None)
        if order.act is RecoveryAction.FORCE_CONFIGURATION and system and (replica := system.supervisor.running):
            # No version is lower than 0, so the catalog's next placement overrides this one.
            replica.force_configuration(0)
        elif order.act is RecoveryAction.SET_ASIDE and system:
            system.set_aside()
        elif order.act is RecoveryAction.SET_ASIDE:
            self._replicas.set_aside(partition)
        elif order.act is RecoveryAction.REINSTATE and (aside := self._longest_aside(partition)):
            self._reinstated.add(partition)
            (system or self._replicas).reinstate(aside)

    def _longest_aside(self, partition: PartitionId) -> SetAsideReplica | None:
        copies = [copy for copy in self._storage.aside if copy.partition == partition]
        return max(copies, key=lambda copy: (copy.last_segment_index, copy.path), default=None)

    def _describe(self, supervisor: Supervisor[Any, Any]) -> ReplicaCopy | None:
        """None while it is being opened or closed."""
        partition, replica = supervisor.id, supervisor.running
        row, aside = self._storage.replicas[partition], self._longest_aside(partition)
        copy = partial(
            ReplicaCopy,
            partition,
            Member(self._cluster_view.me, row.incarnation),
            row.version,
            aside=str(aside.path) if aside else "",
            aside_last_segment=aside.last_segment_index if aside else 0,
            reinstate_failed=partition in self._reinstated,
        )
        if supervisor.damaged:
            return copy(Configuration(()), 0, 0, 0, damaged=True, beyond_repair=supervisor.beyond_repair)
        if replica is None or replica.stopped:
            return None
        status = replica.status()
        end_position = max(status.logged_end_position, replica.machine.end_position)
        return copy(replica.configuration, status.last_term, status.last_index, end_position)


def set_aside(storage: Storage, state: CatalogState) -> list[Problem]:
    """Each copy that this broker has set aside, for `status`."""
    problems = []
    for copy in storage.aside:
        known = state.placement(copy.partition) is not None
        label = label_of(state.name_of(copy.partition), copy.partition.number) if known else "an unknown partition"
        message = f"broker {storage.identity.broker} has set aside a copy of {label} in {copy.path}"
        cure = (
            "delete it once the partition is in sync again; `quorumlog cluster force-recover` uses it if it is the last"
        )
        problems.append(Problem("set_aside", NOTICE, message, cure))
    return problems
