"""Carries out what the catalog asks of the partitions that this broker leads, and reports back when it is done.

No step is remembered. Each follows from the catalog and the partition as they are, so any new leader carries on.
On the controller it also enrols brokers, and plans the moves that the catalog's wishes call for.
"""

from collections import defaultdict
from functools import partial
from typing import Any

import trio
from msgspec.structs import replace

from ..partitions.clock import Clock
from ..partitions.doorbell import Doorbell
from ..partitions.partition import Partition
from ..partitions.raft.membership import MembershipGoal
from ..partitions.raft.settings import RaftSettings
from ..protocol.ids import CATALOG
from .catalog.catalog import Catalog
from .catalog.model import BrokerEntry, NoteMoved, NoteSealed, Placement, QueueMoves, Report
from .catalog.planner import plan_repairs
from .directory import Directory
from .peers.mesh import Mesh
from .peers.wire import ToController
from .replicas import Replicas
from .system import SystemPartition


class Steward:
    def __init__(
        self,
        me: BrokerEntry,
        system: list[SystemPartition[Any]],
        catalog: Catalog,
        replicas: Replicas,
        directory: Directory,
        mesh: Mesh,
        clock: Clock,
    ) -> None:
        self._me = me
        self._system = system
        self._catalog = catalog
        self._replicas = replicas
        self._directory = directory
        self._mesh = mesh
        self._clock = clock
        self._doorbell = Doorbell()
        self._busy = True
        self._roles: object = None
        self._planned_revision = -1
        catalog.watchers.append(self._doorbell.ring)
        for each in system:
            each.watchers.append(self._system_changed)
        mesh.on_presence = replicas.on_closed = self._doorbell.ring
        mesh.placement = lambda partition: catalog.state.placement(partition)
        replicas.on_change = self._partition_changed
        mesh.handlers[ToController] = lambda _, frame: catalog.take_report(frame.report)

    async def run(self, settings: RaftSettings) -> None:
        async with trio.open_nursery() as tasks:
            tasks.start_soon(self._enforce_retention, settings.election_timeout_s)
            while True:
                self._busy = self._do_duties()
                await self._clock.sleep(settings.heartbeat_interval_s / 10)
                if self._busy:  # a report may be lost, and the controller may change
                    with self._clock.move_on_after(settings.election_timeout_s / 4):
                        await self._doorbell.wait()
                else:
                    await self._doorbell.wait()

    def describe_broker(self) -> None:
        catalog, groups = self._system
        me = replace(self._me, system_versions=(catalog.version, groups.version))
        if self._directory.present.get(me.id) != me:
            self._mesh.describe_self(me)
            self._doorbell.ring()

    def _system_changed(self) -> None:
        """Most changes are commits of groups' positions, which call for nothing."""
        roles = [(each.supervisor, each.leading) for each in self._system]
        if roles != self._roles:
            self._roles = roles
            self.describe_broker()
            self._doorbell.ring()
        self._partition_changed()

    def _partition_changed(self) -> None:
        if self._busy:
            self._doorbell.ring()

    async def _enforce_retention(self, interval_s: float) -> None:
        while True:
            await self._clock.sleep(interval_s)
            for partition in self._directory.claims[self._me.id]:
                if running := self._replicas.running(partition):
                    running.enforce_retention()

    def _do_duties(self) -> bool:
        """True while the catalog shows anything unfinished."""
        state = self._catalog.state
        unfinished = self._catalog.leading and self._control()
        for loss in self._replicas.lost():
            unfinished = True
            self._report(loss)
        for each, placement in zip(self._system, state.system, strict=False):
            # After a forced recovery its voters are not as the catalog has them, though no move has begun.
            if (replica := each.supervisor.running) and replica.raft.leading:
                self._move(replica, placement)
            unfinished |= placement.moving
        sealed: dict[str, list[int]] = defaultdict(list)
        for topic in state.topics.values():
            for partition, placement in topic.partitions():
                to_seal = topic.deleting and not placement.sealed
                unfinished |= to_seal or placement.moving
                if (
                    (running := self._replicas.running(partition))
                    and placement.moving
                    and (seizure := placement.seizure)
                ):
                    running.post(partial(_seize_if_heir, running, seizure))
                if running is None or not running.raft.leading:
                    continue
                if placement.moving:
                    self._move(running, placement)
                if to_seal and running.machine.state.sealed:
                    sealed[topic.id].append(partition.number)
                elif to_seal:
                    running.seal()
        for topic_id, numbers in sealed.items():
            self._report(NoteSealed(topic_id, numbers))
        return unfinished

    def _control(self) -> bool:
        state = self._catalog.state
        if self._catalog.enrol(self._directory.present.values()):
            return True
        if state.revision != self._planned_revision:
            if targets := plan_repairs(state, self._directory.alive()):
                self._catalog.take_report(QueueMoves(targets, state.revision))
                return True
            self._planned_revision = state.revision
        return False

    def _move(self, partition: Partition[Any], placement: Placement) -> None:
        if not placement.goal.is_met_by(partition.applier.configuration):
            partition.post(partial(_set_goal, partition, placement.goal))
        elif placement.moving:
            self._report(NoteMoved(partition.id, placement.version))

    def _report(self, report: Report) -> None:
        controller = self._directory.leader_of(CATALOG)
        if controller == self._me.id:
            self._catalog.take_report(report)
        elif controller is not None:
            self._mesh.tell(controller, ToController(report))


def _seize_if_heir(partition: Partition[Any], seizure: MembershipGoal) -> None:
    if partition.me in seizure.voters and partition.raft.log.configuration.version < seizure.version:
        partition.raft.seize(seizure.version)


def _set_goal(partition: Partition[Any], goal: MembershipGoal) -> None:
    if leader := partition.raft.leading:
        leader.goal = goal
