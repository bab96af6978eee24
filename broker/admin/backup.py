"""Answers the requests of backup and restore for one partition, and `ListSources`, which shares their reply."""

from quorumlog.broker.catalog.model import Placement
from quorumlog.broker.hosting.replicas import HostedReplicas
from quorumlog.partitions.records.machine import RecordMachine, deleted
from quorumlog.partitions.records.restoring import RESTORING_CURE, proposals_for, summary_of
from quorumlog.partitions.replica.proposals import no_leader
from quorumlog.partitions.replica.replica import Replica
from quorumlog.protocol.cluster import Problem
from quorumlog.protocol.replies import Respond
from quorumlog.protocol.requests import ListSources, Restore, Summarize
from quorumlog.runtime.problems import CRITICAL


def serve_backup(
    partition: Replica[RecordMachine],
    placement: Placement | None,
    request: Summarize | ListSources | Restore,
    respond: Respond,
) -> None:
    if isinstance(request, Restore):
        for proposal in proposals_for(request, respond):
            partition.propose(proposal)
        return

    # The local catalog is recent enough for this: after a forced recovery, it chose or made the running replica.
    history = placement.forced.version if placement and placement.forced else 0

    def confirmed(current: bool) -> None:
        machine = partition.machine
        if not current:
            respond(no_leader(partition.label))
        elif machine.state.sealed:
            respond(deleted(machine.topic))
        else:
            respond(summary_of(machine.state, request.skip, history))

    partition.confirm(confirmed)


def unfinished_restores(replicas: HostedReplicas) -> list[Problem]:
    topics = sorted({it.machine.topic for it in replicas.all_running() if it.leading and it.machine.state.restoring})
    return [Problem("restoring", CRITICAL, f"topic {topic} is being restored", RESTORING_CURE) for topic in topics]
