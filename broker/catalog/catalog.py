"""This broker's replica of the catalog: a system partition whose voters are the cluster's founders."""

from collections.abc import Callable

from msgspec.structs import replace

from ...partitions.host import Host
from ...partitions.journal.metastore import Founding
from ...partitions.journal.storage import NewReplica
from ...partitions.partition import Opened, Partition
from ...partitions.proposals import no_leader
from ...partitions.raft.entries import Configuration, Snapshot
from ...partitions.raft.settings import RaftSettings
from ...partitions.state_machine import Proposal, encode_versioned
from ...partitions.supervisor import Supervisor
from ...protocol.ids import CATALOG
from ...protocol.limits import MIB
from ...protocol.replies import Respond
from .machine import CatalogMachine
from .model import BrokerEntry, Command, Report
from .placement import member_for
from .state import CatalogState

LABEL = "the catalog of topics"
SEGMENT_BYTES = 1 * MIB


class Catalog:
    """`state` is what has committed here, and may be behind. `watchers` are called when it or the leader changes."""

    def __init__(self, host: Host, founding: Founding, settings: RaftSettings) -> None:
        self.state = CatalogState()
        self.watchers: list[Callable[[], None]] = []
        self.founders = {f.broker: BrokerEntry(f.broker, f.disk_id, f.address, f.priority) for f in founding.founders}
        self.supervisor = Supervisor(host, CATALOG, LABEL, CatalogMachine, self._build, settings.election_timeout_s)
        self._host = host
        self._settings = replace(settings, announce_commits=True)

    @property
    def brokers(self) -> dict[int, BrokerEntry]:
        return self.founders | self.state.brokers

    @property
    def leading(self) -> bool:
        return (running := self.supervisor.running) is not None and running.raft.leading is not None

    async def create_replica(self) -> None:
        """Once, after the founding."""
        storage = self._host.storage
        if CATALOG not in storage.replicas:
            members = {n: member_for(n, founder.disk_id, CATALOG, 0) for n, founder in self.founders.items()}
            start = founding_snapshot(Configuration(tuple(members.values())))
            await storage.create_replicas([NewReplica(CATALOG, members[storage.identity.broker].incarnation, 0, start)])

    def submit(self, command: Command, respond: Respond) -> None:
        self._propose(Proposal(encode_versioned(command), respond))

    def take_report(self, report: Report) -> None:
        self._propose(Proposal(encode_versioned(report), lambda _: None, internal=True))

    def confirm(self, done: Callable[[bool], None]) -> None:
        """`done(True)` once `state` shows every change that was acknowledged before now."""

        def confirmed(current: bool) -> None:
            self._take_state()
            done(current)

        if running := self.supervisor.running:
            running.confirm(confirmed)
        else:
            done(False)

    def _propose(self, proposal: Proposal) -> None:
        if running := self.supervisor.running:
            running.propose(proposal)
        else:
            proposal.respond(no_leader(LABEL))

    def _build(self, opened: Opened[CatalogMachine]) -> Partition[CatalogMachine]:
        partition = Partition(self._host, opened, self._settings, self._changed)
        partition.max_segment_bytes = SEGMENT_BYTES
        self.state = partition.machine.state
        self._set_priorities(partition)
        partition.post(self._changed)
        return partition

    def _take_state(self) -> None:
        """Installing a snapshot gives the machine a new one."""
        if running := self.supervisor.running:
            self.state = running.machine.state

    def _changed(self) -> None:
        self._take_state()
        if running := self.supervisor.running:
            self._set_priorities(running)
        for watcher in self.watchers:
            watcher()

    def _set_priorities(self, partition: Partition[CatalogMachine]) -> None:
        # Only what has committed counts, since founders may have heard different things of each other.
        known = self.state.brokers
        order = tuple(sorted(self.founders, key=lambda n: (-known[n].priority if n in known else 0, n)))
        partition.set_priorities(order)


def founding_snapshot(configuration: Configuration) -> Snapshot:
    """At index 1, so that a replica that joins later, with nothing, is sent it like any other snapshot."""
    return Snapshot(1, 0, configuration, b"")
