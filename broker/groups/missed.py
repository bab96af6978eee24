"""Finds the groups whose unhandled records retention has deleted, for `status`."""

import shlex
from collections.abc import Iterator

from quorumlog.broker.hosting.replicas import HostedReplicas
from quorumlog.protocol.cluster import Problem
from quorumlog.runtime.problems import WARNING

from .state import GroupsState


def passed_by_retention(groups: GroupsState, replicas: HostedReplicas) -> Iterator[Problem]:
    """Each leader reports on its own partitions."""
    trimmed = {it.id: it for it in replicas.all_running() if it.machine.start_position and it.leading}
    for name, group in groups.groups.items() if trimmed else ():
        for partition in sorted(group.positions.keys() & trimmed.keys()):
            replica = trimmed[partition]
            if (missed := replica.machine.start_position - group.positions[partition].position) > 0:
                records = f"{missed:,} record{'s' * (missed > 1)} of {replica.label}"
                place = f"--topic {replica.machine.topic} --partition {partition.number}"
                yield Problem(
                    "group_missed_records",
                    WARNING,
                    f"group {name} has missed {records}: retention deleted them before it had handled them",
                    f"to go on without them, run `quorumlog group reset {shlex.quote(name)} {place} --to earliest`;"
                    " or delete the group, if it is no longer used",
                )
