"""Answers `status` by asking every broker that is in touch. It needs no quorum."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from quorumlog.broker.catalog.catalog import Catalog
from quorumlog.broker.catalog.model import Placement, TopicEntry
from quorumlog.broker.catalog.placement import leader_order
from quorumlog.broker.peers.calls import PeerCalls
from quorumlog.broker.peers.cluster_view import ClusterView
from quorumlog.broker.peers.registry import ReplicaRegistry
from quorumlog.broker.peers.wire import ReplicaStatus, StatusQuery, StatusReply
from quorumlog.partitions.replica.host import Host
from quorumlog.partitions.replica.replica import Replica
from quorumlog.partitions.replica.request_errors import confined
from quorumlog.protocol.cluster import ClusterStatus, PartitionStatus
from quorumlog.protocol.ids import CATALOG, GROUPS, PartitionId
from quorumlog.protocol.replies import Layout, Respond, Status, TopicLayout
from quorumlog.protocol.requests import GetLayout, GetStatus

from .diagnosis import diagnose

_START_S = 3.0
_POLL_S = 0.05

_Answers = dict[int, StatusReply]
_Reports = dict[PartitionId, dict[int, ReplicaStatus]]  # and by broker


@dataclass(eq=False, repr=False)
class StatusCollector:
    """Answers GetStatus and GetLayout by merging what each broker reports of its own replicas."""

    _cluster_id: str
    _catalog: Catalog
    _cluster_view: ClusterView
    _registry: ReplicaRegistry
    _calls: PeerCalls
    _host: Host
    _max_wait_s: float

    def __post_init__(self) -> None:
        self._clock = self._host.clock
        self._problems = self._host.problems
        self._awaited_until_s: dict[PartitionId, float] = {}  # empty partitions that were last seen out of sync

    def collect(self, request: GetStatus, respond: Respond) -> None:
        """It shows the newest topics if the catalog has a quorum, and otherwise those that this broker knows."""

        def ask(_: bool = False) -> None:
            if alarm.callback:
                alarm.cancel()
                with confined(respond):
                    self._calls.call_all(StatusQuery, self.own_reply, self._max_wait_s, answered)

        def answered(answers: _Answers, _: bool) -> None:
            with confined(respond):
                respond(Status(self._summarise(answers)))

        alarm = self._clock.call_at(self._clock.now() + self._max_wait_s / 2, ask)
        self._catalog.confirm(ask)

    def layout(self, request: GetLayout, respond: Respond) -> None:
        """Only a leader knows which replicas are in sync, so the brokers are asked, about these topics alone."""
        named = self._catalog.state.named
        wanted = sorted(named) if request.topics is None else dict.fromkeys(request.topics)
        topics = [topic for name in wanted if (topic := named.get(name)) and not topic.deleting]

        def answered(answers: _Answers, _: bool) -> None:
            with confined(respond):
                reports, brokers = _by_partition(answers), self._cluster_view.describe(self._cluster_view.alive())
                layouts = [self._lay_out(topic, reports) for topic in topics]
                if sum(self._is_starting(*each, reports) for each in zip(topics, layouts, strict=True)):
                    self._clock.call_at(self._clock.now() + _POLL_S, partial(self.layout, request, respond))
                else:
                    respond(Layout(self._cluster_id, brokers, layouts))

        if partitions := [partition for topic in topics for partition, _ in topic.partitions()]:
            query = partial(StatusQuery, partitions=partitions)
            self._calls.call_all(query, self.own_reply, self._max_wait_s, answered)
        else:
            answered({}, True)

    def _lay_out(self, topic: TopicEntry, reports: _Reports) -> TopicLayout:
        layout = TopicLayout(topic.name, [], [])
        for partition, placement in topic.partitions():
            leader, replicas = self._cluster_view.leader_of(partition), placement.brokers
            in_sync = {leader, *_combine(topic.name, partition, replicas, reports[partition]).in_sync}
            layout.leaders.append(leader)
            layout.replicas.append(replicas)
            layout.in_sync.append([broker for broker in replicas if broker in in_sync])
            layout.offline.append([broker for broker in replicas if broker not in (leader, *reports[partition])])
        return layout

    def _is_starting(self, topic: TopicEntry, layout: TopicLayout, reports: _Reports) -> bool:
        """Whether to wait a moment for its replicas. Kafka's clients expect a new topic to be wholly in sync."""
        now_s, starting, alive = self._clock.now(), False, set(self._cluster_view.alive())
        for (partition, _), replicas, in_sync in zip(topic.partitions(), layout.replicas, layout.in_sync, strict=True):
            if (
                in_sync == replicas
                or not alive.issuperset(replicas)
                or any(it.end for it in reports[partition].values())
            ):
                self._awaited_until_s.pop(partition, None)
            else:
                starting |= now_s < self._awaited_until_s.setdefault(partition, now_s + _START_S)
        return starting

    def own_reply(self, query: StatusQuery) -> StatusReply:
        if query.partitions is not None:
            hosted = filter(None, map(self._registry.get, query.partitions))
            return StatusReply(query.id, [_describe(it.running) for it in hosted if it.running], [])
        problems = [replace(it, broker=it.broker or self._cluster_view.me) for it in self._problems.current()]
        return StatusReply(query.id, list(map(_describe, self._registry.running())), problems)

    def _summarise(self, answers: _Answers) -> ClusterStatus:
        reports = _by_partition(answers)
        state = self._catalog.state
        partitions = [
            _combine(name, partition, list(leader_order(placement, state.brokers)), reports[partition])
            for name, topic in sorted(state.named.items())
            if not topic.deleting
            for partition, placement in topic.partitions()
        ]
        order = list(self._catalog.leader_order())
        catalog = _combine("the catalog", CATALOG, order, reports[CATALOG])
        groups = _combine("the store of groups", GROUPS, order, reports[GROUPS])
        brokers = self._cluster_view.describe(answers)
        noted = [problem for answer in answers.values() for problem in answer.problems]
        due = {
            (name, partition.number): replicas_due(placement)
            for name, topic in state.named.items()
            for partition, placement in topic.partitions()
        }
        problems = diagnose(brokers, catalog, groups, partitions, due, noted, self._cluster_view.dial_failures)
        return ClusterStatus(self._cluster_id, catalog.leader, brokers, partitions, problems)


def replicas_due(placement: Placement) -> int:
    """Replicas that have just been asked for are not missing."""
    return min(placement.replicas, placement.former_replicas or placement.replicas)


def _by_partition(answers: _Answers) -> _Reports:
    reports: _Reports = defaultdict(dict)
    for broker, answer in answers.items():
        for replica in answer.replicas:
            reports[replica.partition][broker] = replica
    return reports


def _combine(
    topic: str, partition: PartitionId, order: list[int], reports: dict[int, ReplicaStatus]
) -> PartitionStatus:
    """Merge the replicas' reports. That of the newest leader counts, or else that with the highest commit index."""
    broker, best = max(
        reports.items(),
        key=lambda pair: (pair[1].leading and pair[1].term, pair[1].commit_index, pair[1].term),
        default=(0, ReplicaStatus(partition, 0, False, 0, order, [], [], 0, 0)),
    )
    voters = [n for n in dict.fromkeys(order + best.voters) if n in (best.voters or order)]
    members = voters, best.learners, [n for n in voters if n in best.in_sync and n in reports]
    lag = {n: max(0, best.end - report.end) for n, report in reports.items() if n in voters or n in best.learners}
    leader = broker if best.leading else None
    return PartitionStatus(topic, partition.number, leader, best.term, *members, best.start, best.end, lag)


def _describe(partition: Replica[Any]) -> ReplicaStatus:
    status = partition.status()
    configuration = partition.configuration
    voters = [member for member in configuration.members if configuration.is_voter(member)]
    # A broker that has lost its files is not in sync until the removal of its old member has committed.
    members = {*configuration.members, *status.committed_configuration.members}
    renewing = {broker for broker, count in Counter(it.broker for it in members).items() if count > 1}
    renewing.update(it.broker for it in voters if it in status.lost)
    return ReplicaStatus(
        partition.id,
        status.term,
        partition.established,
        status.commit_index,
        [voter.broker for voter in voters],
        [learner.broker for learner in configuration.learners],
        [voter.broker for voter in voters if voter in status.in_sync and voter.broker not in renewing],
        partition.machine.start_position,
        partition.machine.end_position,
    )
