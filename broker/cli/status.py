"""`quorumlog status`: how the cluster is, and what is wrong with it."""

from collections.abc import Iterable
from typing import Annotated

from typer import Option

from ...protocol.cluster import ClusterStatus, PartitionStatus
from ...protocol.errors import QuorumlogError
from .options import AsJson
from .output import counted, emit_json, emit_line, emit_table
from .target import Target, client_command


@client_command
def status(
    target: Target,
    as_json: AsJson = False,
    check: Annotated[bool, Option("--check", help="Exit with 1 if the cluster is degraded.")] = False,
) -> None:
    """Show brokers and partitions.

    This works without a quorum too, as far as the contacted broker can see.
    """
    with target.client() as client:
        cluster = client.status()
    faults = "; ".join(faults_of(cluster))
    if as_json:
        emit_json(cluster)
    else:
        emit_line(f"cluster {cluster.cluster_id} is {f'degraded: {faults}' if faults else 'healthy'}\n")
        emit_table(
            ["broker", "address", "state", "role"],
            [
                (
                    it.id,
                    it.address,
                    "alive" if it.alive else "down",
                    "controller" if it.id == cluster.controller else "",
                )
                for it in cluster.brokers
            ],
        )
        if cluster.partitions:
            emit_line()
            emit_partitions(cluster.partitions)
    if check and faults:
        raise QuorumlogError(f"the cluster is degraded: {faults}")


def faults_of(cluster: ClusterStatus) -> list[str]:
    faults = [f"broker {broker.id} is down" for broker in cluster.brokers if not broker.alive]
    if cluster.controller is None:
        faults.append("no controller")
    led = [partition for partition in cluster.partitions if partition.leader is not None]
    if leaderless := len(cluster.partitions) - len(led):
        faults.append(f"{counted(leaderless, 'partition')} without a leader")
    if lagging := sum(not set(partition.replicas) <= set(partition.in_sync) for partition in led):
        faults.append(f"{counted(lagging, 'partition')} with a replica out of sync")
    return faults


def emit_partitions(partitions: Iterable[PartitionStatus]) -> None:
    emit_table(
        ["topic", "partition", "leader", "term", "replicas", "learners", "in sync", "start", "end"],
        [
            (
                it.topic,
                it.partition,
                it.leader or "-",
                it.term,
                *(",".join(map(str, brokers)) or "-" for brokers in (it.replicas, it.learners, it.in_sync)),
                it.start,
                it.end,
            )
            for it in partitions
        ],
    )
