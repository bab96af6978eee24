"""Finds this broker's replica of a partition, whether of a topic or of the catalog or the groups."""

from typing import Any

from quorumlog.partitions.replica.replica import Replica
from quorumlog.partitions.replica.supervisor import Supervisor
from quorumlog.protocol.ids import PartitionId


class ReplicaRegistry(dict[PartitionId, Supervisor[Any, Any]]):
    """The supervisor of each replica on this broker. A replica is not running while it opens, restarts or closes."""

    def running(self) -> list[Replica[Any]]:
        return [supervisor.running for supervisor in self.values() if supervisor.running]

    def find_running(self, partition: PartitionId) -> Replica[Any] | None:
        return supervisor.running if (supervisor := self.get(partition)) else None
