"""This broker's replica of the catalog."""

from ...partitions.host import Host
from ...partitions.journal.metastore import Founding
from ...partitions.raft.settings import RaftSettings
from ...protocol.ids import CATALOG
from ..system import SystemPartition
from .machine import CatalogMachine
from .model import BrokerEntry
from .state import CatalogState


class Catalog(SystemPartition[CatalogState]):
    def __init__(self, host: Host, founding: Founding, settings: RaftSettings) -> None:
        super().__init__(CATALOG, "the catalog of topics", CatalogMachine, host, founding, settings)
        self.founders = {f.broker: BrokerEntry(f.broker, f.disk_id, f.address, f.priority) for f in founding.founders}
        self.watchers.append(lambda: self.set_priorities(self.leader_order()))

    @property
    def brokers(self) -> dict[int, BrokerEntry]:
        return self.founders | self.state.brokers

    def leader_order(self) -> tuple[int, ...]:
        """For system partitions. Only what has committed counts, since founders may have heard different things."""
        known = self.state.brokers
        return tuple(sorted(self.founders, key=lambda n: (-known[n].priority if n in known else 0, n)))
