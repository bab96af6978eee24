"""Carries out what the catalog asks of the partitions that this broker leads, and reports back when it is done.

No step is remembered. Each follows from the catalog and the partition as they are, so any new leader carries on.
"""

from collections import defaultdict
from functools import partial

import trio

from ..partitions.clock import Clock
from ..partitions.doorbell import Doorbell
from ..partitions.raft.membership import MembershipGoal
from ..partitions.raft.settings import RaftSettings
from ..partitions.records.partition import RecordPartition
from ..protocol.ids import CATALOG
from .catalog.catalog import Catalog
from .catalog.model import BrokerEntry, NoteMoved, NoteSealed, Placement, RegisterBroker, Report
from .directory import Directory
from .peers.mesh import Mesh
from .peers.wire import ToController
from .replicas import Replicas


class Steward:
    def __init__(
        self, me: BrokerEntry, catalog: Catalog, replicas: Replicas, directory: Directory, mesh: Mesh, clock: Clock
    ) -> None:
        self._me = me
        self._catalog = catalog
        self._replicas = replicas
        self._directory = directory
        self._mesh = mesh
        self._clock = clock
        self._doorbell = Doorbell()
        self._busy = True
        catalog.watchers.append(self._doorbell.ring)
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
        unfinished = state.brokers.get(self._me.id) != self._me
        if unfinished:
            self._report(RegisterBroker(self._me))
        sealed: dict[str, list[int]] = defaultdict(list)
        for topic in state.topics.values():
            for partition, placement in topic.partitions():
                to_seal = topic.deleting and not placement.sealed
                unfinished |= to_seal or placement.moving
                if (running := self._replicas.running(partition)) is None or not running.raft.leading:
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

    def _move(self, partition: RecordPartition, placement: Placement) -> None:
        goal = MembershipGoal(placement.voters, placement.version)
        if goal.is_met_by(partition.applier.configuration):
            self._report(NoteMoved(partition.id, placement.version))
        else:
            partition.post(partial(_set_goal, partition, goal))

    def _report(self, report: Report) -> None:
        controller = self._directory.leader_of(CATALOG)
        if controller == self._me.id:
            self._catalog.take_report(report)
        elif controller is not None:
            self._mesh.tell(controller, ToController(report))


def _set_goal(partition: RecordPartition, goal: MembershipGoal) -> None:
    if leader := partition.raft.leading:
        leader.goal = goal
