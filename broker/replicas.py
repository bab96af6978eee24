"""Keeps the replicas on this broker in step with the catalog: makes, runs, configures and deletes them."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import trio

from ..partitions.doorbell import Doorbell
from ..partitions.host import Host
from ..partitions.journal.errors import StorageError
from ..partitions.journal.metastore import ReplicaRow
from ..partitions.journal.storage import NewReplica
from ..partitions.partition import Opened
from ..partitions.raft.entries import Configuration, Snapshot
from ..partitions.raft.settings import RaftSettings
from ..partitions.records.keyed_partition import KeyedPartition
from ..partitions.records.machine import RecordMachine
from ..partitions.records.partition import RecordPartition
from ..partitions.supervisor import Supervisor
from ..protocol.cluster import TopicSettings
from ..protocol.ids import PartitionId
from ..protocol.validation import EntryValidator
from .catalog.catalog import Catalog
from .catalog.model import Placement
from .catalog.placement import leader_order, member_for
from .system import founding_snapshot

_NOTHING = Snapshot(0, 0, Configuration(()), b"")

logger = logging.getLogger(__name__)


class Replicas:
    """The catalog here may be behind what this broker has already acted on, so every step compares versions."""

    def __init__(
        self,
        host: Host,
        catalog: Catalog,
        settings: RaftSettings,
        validator: EntryValidator | None,
        addressable: dict[PartitionId, Supervisor[Any, Any]],
    ) -> None:
        self.hosted: dict[PartitionId, Supervisor[RecordMachine, RecordPartition]] = {}
        self.on_change: Callable[[], None] = lambda: None
        self._host = host
        self._catalog = catalog
        self._settings = settings
        self._validator = validator
        self._addressable = addressable
        self._doorbell = Doorbell()
        self._frozen = False
        catalog.watchers.append(self._doorbell.ring)

    def running(self, partition: PartitionId) -> RecordPartition | None:
        return supervisor.running if (supervisor := self.hosted.get(partition)) else None

    def freeze(self) -> None:
        """The broker is stopping: start no more."""
        self._frozen = True

    async def run(self) -> None:
        async with trio.open_nursery() as tasks:
            while True:
                await self._doorbell.wait()
                self._start_and_configure(tasks)
                # One must not wait for the other: it may be deleting that frees the space for making.
                for step in (self._delete_surplus, self._create_missing):
                    try:
                        await step()
                    except StorageError as error:
                        logger.error("%s", error)
                        clock = self._host.clock
                        clock.call_at(clock.now() + self._settings.election_timeout_s, self._doorbell.ring)

    def _start_and_configure(self, tasks: trio.Nursery) -> None:
        pause_s = self._settings.election_timeout_s
        for topic in self._catalog.state.topics.values():
            for partition, placement in topic.partitions():
                if running := self.running(partition):
                    self._configure(running)
                elif partition not in self.hosted and self._holds(partition, placement) and not self._frozen:
                    label = f"{topic.name}/{partition.number}"
                    indexed = topic.settings.index_keys
                    machine = partial(RecordMachine, topic.name, partition.number, self._validator, indexed)
                    supervisor = Supervisor(self._host, partition, label, machine, self._build, pause_s)
                    self.hosted[partition] = self._addressable[partition] = supervisor
                    tasks.start_soon(supervisor.run)

    def _holds(self, partition: PartitionId, placement: Placement) -> bool:
        storage = self._host.storage
        row, member = storage.replicas.get(partition), placement.member_on(storage.identity.broker)
        return row is not None and member is not None and not row.retired and row.incarnation == member.incarnation

    def _build(self, opened: Opened[RecordMachine]) -> RecordPartition:
        kind = KeyedPartition if opened.applier.machine.index_keys else RecordPartition
        partition = kind(self._host, opened, self._settings, self.on_change, self._confirm_settings)
        self._configure(partition)
        return partition

    def _confirm_settings(self, topic_id: str, done: Callable[[TopicSettings | None], None]) -> None:
        def confirmed(current: bool) -> None:
            topic = self._catalog.state.topics.get(topic_id)
            done(topic.settings if current and topic else None)

        self._catalog.confirm(confirmed)

    def _configure(self, partition: RecordPartition) -> None:
        state = self._catalog.state
        if placement := state.placement(partition.id):
            partition.configure(state.topics[partition.id.topic_id].settings)
            partition.set_priorities(leader_order(placement, state.brokers))

    async def _delete_surplus(self) -> None:
        surplus = [row.partition for row in self._host.storage.replicas.values() if self._is_surplus(row)]
        supervisors = [self.hosted[partition] for partition in surplus if partition in self.hosted]
        for supervisor in supervisors:
            supervisor.stop()
        for supervisor in supervisors:
            await supervisor.wait_stopped()
            del self.hosted[supervisor.id], self._addressable[supervisor.id]
        await self._host.storage.retire_replicas(surplus)

    def _is_surplus(self, row: ReplicaRow) -> bool:
        state = self._catalog.state
        if row.retired or row.partition.topic_id in state.deleted:
            return not row.retired
        placement = state.placement(row.partition)
        # The end of a move leaves the version as it is, and a replica may have been made while it was leaving.
        return placement is not None and placement.version >= row.version and not self._holds(row.partition, placement)

    async def _create_missing(self) -> None:
        topics = self._catalog.state.topics.values()
        missing = [new for topic in topics for pair in topic.partitions() if (new := self._missing(*pair))]
        if missing:
            await self._host.storage.create_replicas(missing)
            self._doorbell.ring()

    def _missing(self, partition: PartitionId, placement: Placement) -> NewReplica | None:
        identity, row = self._host.storage.identity, self._host.storage.replicas.get(partition)
        member = placement.member_on(identity.broker)
        if member is None:
            return None
        if row and (not row.retired or row.incarnation == member.incarnation or row.version >= placement.version):
            return None
        versions = range(placement.version + 1)
        if all(member != member_for(identity.broker, identity.disk_id, partition, version) for version in versions):
            return None  # that member lived on another disk
        start = founding_snapshot(Configuration(placement.founders)) if member in placement.founders else _NOTHING
        new = NewReplica(partition, member.incarnation, placement.version, start)
        return None if self._host.storage.is_orphaned(new) else new
