"""The broker's part in backup and restore: a partition's replica answers the two requests."""

from ...partitions.problems import CRITICAL
from ...partitions.proposals import no_leader
from ...partitions.records.machine import deleted
from ...partitions.records.partition import RecordPartition
from ...partitions.records.restoring import RESTORING_CURE, proposals_for, summary_of
from ...protocol.cluster import Problem
from ...protocol.replies import Respond
from ...protocol.requests import ListSources, Restore, Summarize
from ..catalog.model import Placement
from ..replicas import Replicas


def serve_backup(
    partition: RecordPartition,
    placement: Placement | None,
    request: Summarize | ListSources | Restore,
    respond: Respond,
) -> None:
    if isinstance(request, Restore):
        for proposal in proposals_for(request, respond):
            partition.propose(proposal)
        return

    # A replica that runs after a forced recovery was named or made by a catalog that shows it.
    history = placement.seizure.version if placement and placement.seizure else 0

    def confirmed(current: bool) -> None:
        machine = partition.machine
        if not current:
            respond(no_leader(partition.label))
        else:
            respond(
                deleted(machine.topic) if machine.state.sealed else summary_of(machine.state, request.skip, history)
            )

    partition.confirm(confirmed)


def unfinished_restores(replicas: Replicas) -> list[Problem]:
    led = (it for supervisor in replicas.hosted.values() if (it := supervisor.running) and it.raft.leading)
    topics = sorted({it.machine.topic for it in led if it.machine.state.restoring})
    return [Problem("restoring", CRITICAL, f"topic {topic} is being restored", RESTORING_CURE) for topic in topics]
