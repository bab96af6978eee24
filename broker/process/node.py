"""A broker's parts once it belongs to a cluster: how they are wired together, and how they stop."""

from collections.abc import Callable
from pathlib import PurePath
from random import Random
from typing import Any

import trio
from msgspec import Struct, field

from quorumlog.broker.admin.backup import unfinished_restores
from quorumlog.broker.admin.digests import Digester
from quorumlog.broker.admin.forced_recovery.epochs import Epochs
from quorumlog.broker.admin.forced_recovery.recovery import ForcedRecovery
from quorumlog.broker.admin.forced_recovery.survivor import Survivor, set_aside
from quorumlog.broker.catalog.catalog import Catalog
from quorumlog.broker.catalog.model import BrokerEntry
from quorumlog.broker.controller.controller import Controller
from quorumlog.broker.controller.growth import Growth
from quorumlog.broker.groups.coordinator import Coordinator
from quorumlog.broker.groups.missed import passed_by_retention
from quorumlog.broker.hosting.disk_care import DiskCare
from quorumlog.broker.hosting.reconciler import Reconciler
from quorumlog.broker.hosting.replicas import HostedReplicas
from quorumlog.broker.hosting.validators import ValidatorGuard, name_of
from quorumlog.broker.membership.peer_list import PeerList
from quorumlog.broker.membership.second_cluster import SecondCluster
from quorumlog.broker.monitoring.readiness import Readiness
from quorumlog.broker.monitoring.status import StatusCollector
from quorumlog.broker.peers.calls import PeerCalls
from quorumlog.broker.peers.cluster_view import ClusterView
from quorumlog.broker.peers.mesh import Mesh
from quorumlog.config.credentials import Credentials
from quorumlog.config.settings import Settings
from quorumlog.gateway.native.gateway import Gateway
from quorumlog.gateway.routing.admission import Limits
from quorumlog.net.handshake import Welcome
from quorumlog.net.network import Network
from quorumlog.partitions.raft.settings import RaftSettings
from quorumlog.partitions.raft.throttle import CatchUpThrottle
from quorumlog.partitions.replica.host import Host
from quorumlog.partitions.replica.replica import Replica
from quorumlog.partitions.replica.system_partition import SystemPartition
from quorumlog.partitions.storage.disk import Disk
from quorumlog.partitions.storage.key_index import KeyIndex
from quorumlog.partitions.storage.metastore import Founding, Metastore
from quorumlog.partitions.storage.storage import Storage
from quorumlog.protocol.features import FEATURES
from quorumlog.protocol.limits import MIB
from quorumlog.protocol.validation import EntryValidator
from quorumlog.runtime.clock import Clock
from quorumlog.runtime.error_boundary import ErrorBoundary

from .dispatch import Dispatcher

_LEADERSHIP_TRANSFER_TIMEOUTS = 3  # the longest that a stopping broker tries to hand over, in election timeouts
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
        error_boundary: ErrorBoundary,
    ) -> None:
        clock, connect, random = seams.clock, seams.network.connect, seams.random
        self._raft = raft
        self._clock = clock
        self._tasks = tasks
        self.welcome = Welcome(founding.cluster_id, settings.id, settings.election_timeout_ms, features=FEATURES)
        self.cluster_view: ClusterView = ClusterView(settings, storage.identity, lambda: self.catalog.brokers)
        self.mesh = Mesh(
            settings, raft, storage, self.cluster_view, connect, clock, random, limits.budget, error_boundary
        )
        calls = PeerCalls(self.mesh, self.cluster_view, clock, random.getrandbits(62), raft.stall_s)
        self.disk_care = care = DiskCare(settings, raft, clock, seams.disk, storage, self.mesh, calls, tasks)
        host = Host(
            clock,
            seams.disk,
            storage,
            self.mesh,
            random,
            seams.open_key_index,
            care.maintenance,
            self.mesh.dates,
            error_boundary,
            self.mesh.guard.peer_memory,
            limits.budget,
            self.cluster_view.features,
        )
        self._host = host
        self.limits = limits
        self.problems = host.problems
        self.problems.sources.append(lambda: limits.problems(settings.id))
        self.second_cluster = SecondCluster(seams.disk, settings.data, self.cluster_view)
        self.mesh.on_foreign_call = self.second_cluster.note_call
        for part in (self.second_cluster, self.mesh.dates, error_boundary, seams.credentials):
            self.problems.sources.append(part.problems)
        self.catalog = Catalog(host, founding, raft, self.mesh.common_features)
        self.coordinator = Coordinator(host, founding, raft, self.catalog)
        self._system: list[SystemPartition[Any]] = [self.catalog, self.coordinator.store]
        self.mesh.replicas.update({system.supervisor.id: system.supervisor for system in self._system})
        throttle = CatchUpThrottle(settings.catch_up_mib_per_s * MIB)
        self.replicas = HostedReplicas(host, self.catalog, raft, validator, self.mesh.replicas, throttle)
        self.peer_list = PeerList(self.catalog, self.cluster_view, self.mesh, storage)
        self.problems.sources += [self.peer_list.problems, lambda: set_aside(storage, self.catalog.state)]
        self.problems.sources.append(lambda: unfinished_restores(self.replicas))
        validator_name = name_of(settings.validator, validator)
        guard = ValidatorGuard(validator_name, self.catalog, self.cluster_view, self.mesh, self.replicas)
        self.problems.sources.append(guard.problems)
        self.problems.sources.append(lambda: passed_by_retention(self.coordinator.store.state, self.replicas))

        parts = self.catalog, self.replicas, self.cluster_view, self.mesh, clock
        me = BrokerEntry(
            settings.id, storage.identity.disk_id, str(settings.address), settings.priority, settings.listeners
        )
        self._reconciler = Reconciler(me, self._system, *parts, error_boundary)
        epochs = Epochs(self.catalog, self.coordinator, self.cluster_view, self.mesh)
        survivor = Survivor(
            self.catalog, self._system, self.replicas, self.peer_list, self.cluster_view, storage, epochs
        )
        forced_recovery = ForcedRecovery(
            self.catalog, self.cluster_view, self.mesh, calls, survivor.attend, raft.election_timeout_s
        )
        self.readiness = Readiness(self.catalog, self.mesh.replicas, self.cluster_view, clock, raft.election_timeout_s)
        status_collector = StatusCollector(
            founding.cluster_id, self.catalog, self.cluster_view, self.mesh, calls, host, raft.election_timeout_s
        )
        controller = Controller(self.catalog, self.cluster_view, random, auto_create=settings.auto_create_topics)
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
            status_collector,
            self.cluster_view,
            digester,
            forced_recovery,
            epochs,
            growth,
            self.second_cluster,
        )
        self.gateway: Gateway = Gateway(dispatcher, self.welcome, connect, clock, tasks, limits, seams.credentials)

    async def start(self) -> None:
        await self.mesh.guard.begin_run(self._host.random)
        self._tasks.start_soon(self.disk_care.run, self._host)
        keep_running = self._host.error_boundary.keep_running
        self._tasks.start_soon(keep_running, "sharing out turns among partitions", self._host.fair_queue.run)
        await self.second_cluster.load()
        await self._host.storage.create_replicas([new for system in self._system for new in system.missing_replicas()])
        self._reconciler.describe_broker()
        for system in self._system:
            self._tasks.start_soon(system.run, self.mesh.replicas)
        for run in (self.mesh.run, self.replicas.run):
            self._tasks.start_soon(run)
        self._tasks.start_soon(keep_running, "watching clients' connections", self.gateway.run)
        self._tasks.start_soon(self._reconciler.run, self._raft)

    async def stop(self) -> None:
        """Hand every leadership over, then close the journals. Neither may take for ever."""
        self.replicas.freeze()
        with self._clock.move_on_after(_LEADERSHIP_TRANSFER_TIMEOUTS * self._raft.election_timeout_s):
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
        led: dict[Replica[Any], None] = {}
        give_up_at_s = clock.now() + _SUCCESSOR_BEATS * beat_s
        while clock.now() < give_up_at_s:
            for partition in self.mesh.running():
                partition.begin_shutdown()
                if partition.leading and len(partition.configuration.voters) > 1:
                    led[partition] = None
                    if partition.status().transferring:
                        give_up_at_s = clock.now() + _SUCCESSOR_BEATS * beat_s
            # A successor may need this broker's vote, so stepping down is not the end.
            if all(self.cluster_view.leader_of(partition.id) not in (None, self.cluster_view.me) for partition in led):
                return
            await clock.sleep(beat_s / 20)
