"""A system partition: a small state on every founder, which commands change and which compacts to a snapshot."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from msgspec.structs import replace

from ..partitions.host import Host
from ..partitions.journal.metastore import Founding
from ..partitions.journal.storage import NewReplica
from ..partitions.partition import Opened, Partition
from ..partitions.proposals import no_leader
from ..partitions.raft.entries import ApplicationEntry, Configuration, Snapshot
from ..partitions.raft.settings import RaftSettings
from ..partitions.state_machine import Admission, Proposal, encode_versioned
from ..partitions.supervisor import Supervisor
from ..protocol.ids import PartitionId
from ..protocol.limits import MIB
from ..protocol.replies import Reply, Respond
from .catalog.placement import member_for

SEGMENT_BYTES = 1 * MIB


class SystemState(Protocol):
    revision: int  # counts changes

    def encode(self) -> bytes: ...


S = TypeVar("S", bound=SystemState)


class SystemMachine(ABC, Generic[S]):
    """It is its own sequencer: the leader runs each command on a copy, to learn the answer before the commit."""

    end_position = 0

    def __init__(self, state: bytes = b"") -> None:
        self.state = self.decode(state)
        self.first_kept_index = 0

    @abstractmethod
    def decode(self, state: bytes) -> S: ...

    @abstractmethod
    def execute(self, command: bytes) -> Reply:
        """A command that is refused changes nothing."""

    def apply(self, entry: ApplicationEntry) -> None:
        if entry.opens_segment:
            self.first_kept_index = entry.index
        for command in entry.batches:
            self.execute(command)

    def snapshot(self) -> bytes:
        return self.state.encode()

    def restore(self, state: bytes) -> None:
        self.state = self.decode(state)

    def sequencer(self) -> "SystemMachine[S]":
        return type(self)(self.snapshot())

    def admit(self, proposal: Proposal, append_ms: int) -> Admission:
        """A client's command is logged even if it changes nothing: only its commit shows that the answer is current."""
        revision = self.state.revision
        reply = self.execute(proposal.batch)
        return Admission(None if proposal.internal and self.state.revision == revision else proposal.batch, reply)


class SystemPartition(Generic[S]):
    """`state` is what has committed here, and may be behind. `watchers` are called when it or the leader changes."""

    def __init__(
        self,
        partition: PartitionId,
        label: str,
        new_machine: Callable[[], SystemMachine[S]],
        host: Host,
        founding: Founding,
        settings: RaftSettings,
    ) -> None:
        self.label = label
        self.watchers: list[Callable[[], None]] = []
        self.supervisor = Supervisor(host, partition, label, new_machine, self._build, settings.election_timeout_s)
        self._machine = new_machine()
        self._host = host
        self._settings = replace(settings, announce_commits=True)
        self._members = {it.broker: member_for(it.broker, it.disk_id, partition, 0) for it in founding.founders}
        self._priorities = tuple(self._members)

    @property
    def state(self) -> S:
        return self._machine.state

    @property
    def leading(self) -> bool:
        return (running := self.supervisor.running) is not None and running.raft.leading is not None

    def missing_replicas(self) -> list[NewReplica]:
        """It is made once, after the founding."""
        storage, partition = self._host.storage, self.supervisor.id
        if partition in storage.replicas:
            return []
        start = founding_snapshot(Configuration(tuple(self._members.values())))
        return [NewReplica(partition, self._members[storage.identity.broker].incarnation, 0, start)]

    def set_priorities(self, brokers: tuple[int, ...]) -> None:
        self._priorities = brokers
        if running := self.supervisor.running:
            running.set_priorities(brokers)

    def submit(self, command: object, respond: Respond) -> None:
        self._propose(Proposal(encode_versioned(command), respond))

    def take_report(self, command: object) -> None:
        """For a command that is sent again until the state shows it."""
        self._propose(Proposal(encode_versioned(command), lambda _: None, internal=True))

    def confirm(self, done: Callable[[bool], None]) -> None:
        """`done(True)` once `state` shows every change that was acknowledged before now."""
        if running := self.supervisor.running:
            running.confirm(done)
        else:
            done(False)

    def when_current(self, then: Callable[[], None], respond: Respond) -> None:
        self.confirm(lambda current: then() if current else respond(no_leader(self.label)))

    def _propose(self, proposal: Proposal) -> None:
        if running := self.supervisor.running:
            running.propose(proposal)
        else:
            proposal.respond(no_leader(self.label))

    def _build(self, opened: Opened[SystemMachine[S]]) -> Partition[SystemMachine[S]]:
        partition = Partition(self._host, opened, self._settings, self._changed)
        partition.max_segment_bytes = SEGMENT_BYTES
        self._machine = partition.machine
        self._changed()
        partition.set_priorities(self._priorities)
        return partition

    def _changed(self) -> None:
        for watcher in self.watchers:
            watcher()


def founding_snapshot(configuration: Configuration) -> Snapshot:
    """At index 1, so that a replica that joins later, with nothing, is sent it like any other snapshot."""
    return Snapshot(1, 0, configuration, b"")
