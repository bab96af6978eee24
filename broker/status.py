"""Answers `status` by asking every broker that is in touch. It needs no quorum."""

from functools import partial

from ..partitions.clock import Clock
from ..partitions.records.partition import RecordPartition
from ..protocol.cluster import ClusterStatus, PartitionStatus
from ..protocol.ids import CATALOG, PartitionId
from ..protocol.replies import Respond, Status
from .catalog.catalog import Catalog
from .catalog.placement import leader_order
from .directory import Directory
from .peers.mesh import Mesh
from .peers.wire import ReplicaStatus, StatusQuery, StatusReply
from .replicas import Replicas

_Answers = dict[int, list[ReplicaStatus]]


class Surveyor:
    def __init__(
        self,
        cluster_id: str,
        catalog: Catalog,
        replicas: Replicas,
        directory: Directory,
        mesh: Mesh,
        clock: Clock,
        patience_s: float,
    ) -> None:
        self._cluster_id = cluster_id
        self._catalog = catalog
        self._replicas = replicas
        self._directory = directory
        self._mesh = mesh
        self._clock = clock
        self._patience_s = patience_s
        self._surveys: dict[int, tuple[_Answers, Respond]] = {}
        self._last_id = 0
        mesh.handlers[StatusQuery] = lambda peer, query: mesh.tell(peer, StatusReply(query.id, self._own_replicas()))
        mesh.handlers[StatusReply] = self._on_reply

    def survey(self, respond: Respond) -> None:
        """It shows the newest topics if the catalog has a quorum, and otherwise those that this broker knows."""

        def ask(_: bool = False) -> None:
            if alarm.callback:
                alarm.cancel()
                self._ask(respond)

        alarm = self._clock.call_at(self._clock.now() + self._patience_s / 2, ask)
        self._catalog.confirm(ask)

    def _ask(self, respond: Respond) -> None:
        self._last_id = survey_id = self._last_id + 1
        self._surveys[survey_id] = {}, respond
        self._clock.call_at(self._clock.now() + self._patience_s, partial(self._finish, survey_id))
        for broker in self._directory.alive():
            if broker != self._directory.me:
                self._mesh.tell(broker, StatusQuery(survey_id))
        self._on_reply(self._directory.me, StatusReply(survey_id, self._own_replicas()))

    def _on_reply(self, broker: int, reply: StatusReply) -> None:
        if reply.id in self._surveys:
            answers, _ = self._surveys[reply.id]
            answers[broker] = reply.replicas
            if answers.keys() >= set(self._directory.alive()):
                self._finish(reply.id)

    def _finish(self, survey_id: int) -> None:
        if survey := self._surveys.pop(survey_id, None):
            answers, respond = survey
            brokers = self._directory.describe(answers)
            controller = self._directory.leader_of(CATALOG)
            controller = controller if controller in answers else None
            respond(Status(ClusterStatus(self._cluster_id, controller, brokers, self._partitions(answers))))

    def _own_replicas(self) -> list[ReplicaStatus]:
        return [_describe(each.running) for each in self._replicas.hosted.values() if each.running]

    def _partitions(self, answers: _Answers) -> list[PartitionStatus]:
        reports = [(broker, replica) for broker, replicas in answers.items() for replica in replicas]
        reports.sort(key=lambda pair: (pair[1].leading and pair[1].term, pair[1].commit_index, pair[1].term))
        best: dict[PartitionId, tuple[int, ReplicaStatus]] = {pair[1].partition: pair for pair in reports}
        state, partitions = self._catalog.state, []
        for name, topic in sorted(state.named.items()):
            for partition, placement in [] if topic.deleting else topic.partitions():
                order = list(leader_order(placement, state.brokers))
                broker, it = best.get(partition) or (0, ReplicaStatus(partition, 0, False, 0, order, [], [], 0, 0))
                voters = [n for n in dict.fromkeys(order + it.voters) if n in (it.voters or order)]
                in_sync = [n for n in voters if n in it.in_sync and n in answers]
                role = broker if it.leading else None, it.term
                members = voters, it.learners, in_sync
                partitions.append(PartitionStatus(name, partition.number, *role, *members, it.start, it.end))
        return partitions


def _describe(partition: RecordPartition) -> ReplicaStatus:
    raft, state = partition.raft, partition.machine.state
    configuration, leader = raft.log.configuration, raft.leading
    voters = [member for member in configuration.members if configuration.is_voter(member)]
    return ReplicaStatus(
        partition.id,
        raft.state.term,
        leader is not None and leader.established,
        raft.log.commit_index,
        [voter.broker for voter in voters],
        [learner.broker for learner in configuration.learners],
        [voter.broker for voter in voters if leader and leader.keeps_up(voter)],
        state.start.position,
        state.end_position,
    )
