"""A broker's parts once it belongs to a cluster: how they are wired together, and how they stop."""

from collections.abc import Callable
from pathlib import PurePath
from random import Random
from typing import Any

import trio
from msgspec import Struct, field

from ..config.credentials import Credentials
from ..config.settings import Settings
from ..gateway.admission import Limits
from ..gateway.gateway import Gateway
from ..partitions.clock import Clock
from ..partitions.confinement import Confinement
from ..partitions.disk import Disk
from ..partitions.host import Host
from ..partitions.journal.key_index import KeyIndex
from ..partitions.journal.metastore import Founding, Metastore
from ..partitions.journal.storage import Storage
from ..partitions.partition import Partition
from ..partitions.raft.allowance import Allowance
from ..partitions.raft.settings import RaftSettings
from ..protocol.features import FEATURES
from ..protocol.handshake import Welcome
from ..protocol.limits import MIB
from ..protocol.validation import EntryValidator
from .backup.service import unfinished_restores
from .catalog.catalog import Catalog
from .catalog.controller import Controller
from .catalog.growth import Growth
from .catalog.model import BrokerEntry
from .directory import Directory
from .disk_care import DiskCare
from .dispatch import Dispatcher
from .forced_recovery.epochs import Epochs
from .forced_recovery.rescue import Rescue
from .forced_recovery.survivor import Survivor, set_aside
from .groups.coordinator import Coordinator
from .groups.missed import passed_by_retention
from .monitoring.readiness import Readiness
from .monitoring.status import Surveyor
from .network import Network
from .peers.calls import PeerCalls
from .peers.mesh import Mesh
from .replicas import Replicas
from .roster import Roster
from .second_cluster import SecondCluster
from .steward import Steward
from .system import SystemPartition
from .validators import ValidatorGuard, name_of
from .verification.digests import Digester

_HANDOVER_TIMEOUTS = 3  # the longest that a stopping broker tries to hand over, in election timeouts
_SUCCESSOR_BEATS = 3  # how long it waits for any successor to appear, in heartbeat intervals


class Seams(Struct, frozen=True):
    """Everything outside a broker. With these replaced, the same broker runs in a simulation."""

    clock: Clock
    disk: Disk
    metastore: Metastore
    network: Network
    random: Random
    open_key_index: Callable[[PurePath], KeyIndex] = KeyIndex
    credentials: Credentials = field(default_factory=Credentials)


class Node:
    """Nothing runs until `start`, which puts every task in `tasks`."""

    def __init__(
        self,
        settings: Settings,
        raft: RaftSettings,
        validator: EntryValidator | None,
        seams: Seams,
        storage: Storage,
        founding: Founding,
        tasks: trio.Nursery,
        limits: Limits,
        confinement: Confinement,
    ) -> None:
        clock, connect, random = seams.clock, seams.network.connect, seams.random
        self._raft = raft
        self._clock = clock
        self._tasks = tasks
        self.welcome = Welcome(founding.cluster_id, settings.id, settings.election_timeout_ms, features=FEATURES)
        self.directory: Directory = Directory(settings, storage.identity, lambda: self.catalog.brokers)
        self.mesh = Mesh(settings, raft, storage, self.directory, connect, clock, random, limits.budget, confinement)
        calls = PeerCalls(self.mesh, self.directory, clock, random.getrandbits(62), raft.stall_s)
        self.disk_care = care = DiskCare(settings, raft, clock, seams.disk, storage, self.mesh, calls, tasks)
        host = Host(
            clock,
            seams.disk,
            storage,
            self.mesh,
            random,
            seams.open_key_index,
            care.upkeep,
            self.mesh.dates,
            confinement,
            self.mesh.guard.witnesses,
            limits.budget,
            self.directory.features,
        )
        self._host = host
        self.limits = limits
        self.problems = host.problems
        self.problems.sources.append(lambda: limits.problems(settings.id))
        self.second_cluster = SecondCluster(seams.disk, settings.data, self.directory)
        self.mesh.on_foreign_call = self.second_cluster.note_call
        for part in (self.second_cluster, self.mesh.dates, confinement, seams.credentials):
            self.problems.sources.append(part.problems)
        self.catalog = Catalog(host, founding, raft, self.mesh.common_features)
        self.coordinator = Coordinator(host, founding, raft, self.catalog)
        self._system: list[SystemPartition[Any]] = [self.catalog, self.coordinator.store]
        self.mesh.replicas.update({system.supervisor.id: system.supervisor for system in self._system})
        allowance = Allowance(settings.catch_up_mib_per_s * MIB)
        self.replicas = Replicas(host, self.catalog, raft, validator, self.mesh.replicas, allowance)
        self.roster = Roster(self.catalog, self.directory, self.mesh, storage)
        self.problems.sources += [self.roster.problems, lambda: set_aside(storage, self.catalog.state)]
        self.problems.sources.append(lambda: unfinished_restores(self.replicas))
        validator_name = name_of(settings.validator, validator)
        guard = ValidatorGuard(validator_name, self.catalog, self.directory, self.mesh, self.replicas)
        self.problems.sources.append(guard.problems)
        self.problems.sources.append(lambda: passed_by_retention(self.coordinator.store.state, self.replicas))

        parts = self.catalog, self.replicas, self.directory, self.mesh, clock
        me = BrokerEntry(
            settings.id, storage.identity.disk_id, str(settings.address), settings.priority, settings.listeners
        )
        self._steward = Steward(me, self._system, *parts, confinement)
        epochs = Epochs(self.catalog, self.coordinator, self.directory, self.mesh)
        survivor = Survivor(self.catalog, self._system, self.replicas, self.roster, self.directory, storage, epochs)
        rescue = Rescue(self.catalog, self.directory, self.mesh, calls, survivor.attend, raft.election_timeout_s)
        self.readiness = Readiness(self.catalog, self.mesh.replicas, self.directory, clock, raft.election_timeout_s)
        surveyor = Surveyor(
            founding.cluster_id, self.catalog, self.directory, self.mesh, calls, host, raft.election_timeout_s
        )
        controller = Controller(self.catalog, self.directory, random, auto_create=settings.auto_create_topics)
        digester = Digester(settings.id, self.mesh, calls)
        growth = Growth(
            self.catalog,
            self.coordinator.store,
            lambda request, respond: self.gateway.own_caller().route(request, respond),
            lambda: bool(seams.credentials.keyring),
            clock,
            tasks,
        )
        dispatcher = Dispatcher(
            self.catalog,
            controller,
            self.coordinator,
            self.replicas,
            surveyor,
            self.directory,
            digester,
            rescue,
            epochs,
            growth,
            self.second_cluster,
        )
        self.gateway: Gateway = Gateway(dispatcher, self.welcome, connect, clock, tasks, limits, seams.credentials)

    async def start(self) -> None:
        await self.mesh.guard.begin_run(self._host.random)
        self._tasks.start_soon(self.disk_care.run, self._host)
        keep_running = self._host.confinement.keep_running
        self._tasks.start_soon(keep_running, "sharing out turns among partitions", self._host.ration.run)
        await self.second_cluster.load()
        await self._host.storage.create_replicas([new for system in self._system for new in system.missing_replicas()])
        self._steward.describe_broker()
        for system in self._system:
            self._tasks.start_soon(system.run, self.mesh.replicas)
        for run in (self.mesh.run, self.replicas.run):
            self._tasks.start_soon(run)
        self._tasks.start_soon(keep_running, "watching clients' connections", self.gateway.run)
        self._tasks.start_soon(self._steward.run, self._raft)

    async def stop(self) -> None:
        """Hand every leadership over, then close the journals. Neither may take for ever."""
        self.replicas.freeze()
        with self._clock.move_on_after(_HANDOVER_TIMEOUTS * self._raft.election_timeout_s):
            await self._hand_over()
        supervisors = list(self.mesh.replicas.values())
        for supervisor in supervisors:
            supervisor.stop()
        with self._clock.move_on_after(self._raft.stall_s):
            for supervisor in supervisors:
                await supervisor.wait_stopped()
            await self.mesh.guard.save_sightings()

    async def _hand_over(self) -> None:
        clock, beat_s = self._clock, self._raft.heartbeat_interval_s
        led: dict[Partition[Any], None] = {}
        give_up_at_s = clock.now() + _SUCCESSOR_BEATS * beat_s
        while clock.now() < give_up_at_s:
            for partition in self.mesh.running():
                if not partition.raft.state.retiring:
                    partition.post(partition.raft.retire)
                if (leader := partition.raft.leading) and len(partition.raft.log.configuration.voters) > 1:
                    led[partition] = None
                    if leader.handover.target is not None:
                        give_up_at_s = clock.now() + _SUCCESSOR_BEATS * beat_s
            # A successor may need this broker's vote, so stepping down is not the end.
            if all(self.directory.leader_of(partition.id) not in (None, self.directory.me) for partition in led):
                return
            await clock.sleep(beat_s / 20)
