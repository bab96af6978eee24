"""The last steps of a partition's forced recovery, before which it serves nobody.

1. Its leader logs where the log was cut, which begins a new epoch.
2. The coordinator moves each group's position back to the cut, if it was beyond it.

Nothing records that a step has begun. Any request that finds one not yet done starts it, on whichever broker leads.
"""

from functools import partial

from msgspec.structs import replace

from quorumlog.broker.catalog.catalog import Catalog
from quorumlog.broker.groups.coordinator import Coordinator
from quorumlog.broker.peers.cluster_view import ClusterView
from quorumlog.broker.peers.mesh import Mesh
from quorumlog.broker.peers.recovery_wire import GroupsRewound, LogWasCut
from quorumlog.partitions.records.machine import RecordMachine
from quorumlog.partitions.records.state import cut_batch
from quorumlog.partitions.replica.proposals import no_leader
from quorumlog.partitions.replica.replica import Replica
from quorumlog.partitions.replica.state_machine import Proposal
from quorumlog.protocol.epochs import current_epoch, has_epoch
from quorumlog.protocol.features import Feature
from quorumlog.protocol.ids import GROUPS, PartitionId
from quorumlog.protocol.replies import Code, Failure, Fetched, Reply, Respond, Span
from quorumlog.protocol.requests import Fetch


class Epochs:
    """Holds requests off a recovered partition until it has a new epoch and the groups have been rewound."""

    def __init__(self, catalog: Catalog, coordinator: Coordinator, cluster_view: ClusterView, mesh: Mesh) -> None:
        self._catalog = catalog
        self._coordinator = coordinator
        self._cluster_view = cluster_view
        self._mesh = mesh
        self._rewound: dict[PartitionId, int] = {}  # the epoch of the groups, as the coordinator last gave it

    def advance(self, replica: Replica[RecordMachine]) -> Failure | None:
        """Take the next step if this replica leads. Gives the answer for clients, or None once no step is left."""
        placement, state = self._catalog.state.placement(replica.id), replica.machine.state
        if placement is None or state.sealed or Feature.EPOCHS not in self._cluster_view.features:
            return None
        configuration = replica.configuration
        # After a restart the catalog may be too far behind to show that this replica has forced a configuration.
        forced_unseen = configuration.version > placement.version and len(configuration.voters) <= 1
        if placement.forced and placement.forced.version > state.cut_version:
            replica.propose(Proposal(cut_batch(placement.forced.version), lambda _: None, internal=True))
        elif (not state.cuts or self._groups_are_rewound(replica)) and not forced_unseen:
            return None
        return Failure(Code.NOT_LEADER, f"{replica.label} is finishing a forced recovery")

    def _groups_are_rewound(self, replica: Replica[RecordMachine]) -> bool:
        """Until the replica of the groups here shows it, the coordinator is told again: it may have lost the step."""
        cuts = replica.machine.state.cuts
        if self._coordinator.store.state.epochs.get(replica.id) == current_epoch(cuts):
            self._rewound.pop(replica.id, None)
            return True
        if replica.established:  # before that, its state may lack the latest cut
            self._tell_coordinator(LogWasCut(replica.id, cuts))
        return self._rewound.get(replica.id) == current_epoch(cuts)

    def on_groups_rewound(self, _: int, frame: GroupsRewound) -> None:
        self._rewound[frame.partition] = frame.epoch

    def on_log_was_cut(self, peer: int, frame: LogWasCut) -> None:
        self._coordinator.rewind(frame.partition, frame.cuts)
        epoch = self._coordinator.store.state.epochs.get(frame.partition, 0)
        self._mesh.tell(peer, GroupsRewound(frame.partition, epoch))

    def _tell_coordinator(self, frame: LogWasCut) -> None:
        coordinator = self._cluster_view.leader_of(GROUPS)
        if coordinator == self._cluster_view.me:
            self._coordinator.rewind(frame.partition, frame.cuts)
        elif coordinator is not None:
            self._mesh.tell(coordinator, frame)


def answer_other_epoch(replica: Replica[RecordMachine], request: Fetch) -> Reply | None:
    """A reader from another epoch is told the cuts at once. Its position may be one that it would wait for in vain."""
    state = replica.machine.state
    if request.epoch is None or request.epoch == current_epoch(state.cuts):
        return None
    if not has_epoch(state.cuts, request.epoch) and not replica.established:
        return no_leader(replica.label)  # this replica may only be behind
    return Fetched([], state.start.position, state.end_position, cuts=state.cuts)


def with_cuts(replica: Replica[RecordMachine], respond: Respond) -> Respond:
    """For the answer to a read, which may come after a cut that was not yet there when it was asked."""
    return partial(_add_cuts, replica, respond)


def _add_cuts(replica: Replica[RecordMachine], respond: Respond, reply: Reply) -> None:
    cuts = replica.machine.state.cuts
    respond(replace(reply, cuts=cuts) if cuts and isinstance(reply, Span | Fetched) else reply)
