"""The broker as the gateway sees it: each request goes to the replica or the service that answers it."""

from collections.abc import Sequence, Set
from functools import partial

from quorumlog.broker.admin.backup import serve_backup
from quorumlog.broker.admin.digests import Digester
from quorumlog.broker.admin.forced_recovery.epochs import Epochs, answer_other_epoch, with_cuts
from quorumlog.broker.admin.forced_recovery.recovery import ForcedRecovery
from quorumlog.broker.catalog.catalog import Catalog
from quorumlog.broker.controller.controller import Controller
from quorumlog.broker.controller.growth import Growth
from quorumlog.broker.controller.operations import Operations
from quorumlog.broker.groups.coordinator import Coordinator
from quorumlog.broker.hosting.replicas import HostedReplicas
from quorumlog.broker.membership.second_cluster import SecondCluster
from quorumlog.broker.monitoring.status import StatusCollector
from quorumlog.broker.peers.cluster_view import ClusterView
from quorumlog.partitions.records.machine import deleted
from quorumlog.partitions.records.restoring import being_restored
from quorumlog.partitions.records.sources import forget_sources
from quorumlog.partitions.replica.proposals import no_leader
from quorumlog.protocol.addresses import Address
from quorumlog.protocol.cluster import no_such_partition
from quorumlog.protocol.features import feature_of, not_upgraded
from quorumlog.protocol.ids import CATALOG, PartitionId
from quorumlog.protocol.replies import Abandon, Code, Done, Failure, Respond
from quorumlog.protocol.requests import (
    AlterTopic,
    Append,
    CancelMoves,
    CheckAdmin,
    CommitPositions,
    Consistency,
    CreateTopic,
    DeleteTopic,
    Fetch,
    ForceRecover,
    ForgetSources,
    GetDigests,
    GetLayout,
    GetStatus,
    GroupRequest,
    ListMoves,
    ListSources,
    ListTopics,
    Locate,
    MoveReplicas,
    PartitionRequest,
    Positions,
    Rebalance,
    RemoveBroker,
    Request,
    Restore,
    Summarize,
    TransferLeader,
)


class Dispatcher:
    def __init__(
        self,
        catalog: Catalog,
        controller: Controller,
        coordinator: Coordinator,
        replicas: HostedReplicas,
        status_collector: StatusCollector,
        cluster_view: ClusterView,
        digester: Digester,
        forced_recovery: ForcedRecovery,
        epochs: Epochs,
        growth: Growth,
        second_cluster: SecondCluster,
    ) -> None:
        self._catalog = catalog
        self._controller = controller
        self._coordinator = coordinator
        self._replicas = replicas
        self._status_collector = status_collector
        self._cluster_view = cluster_view
        self._digester = digester
        self._operations = Operations(catalog, cluster_view)
        self._forced_recovery = forced_recovery
        self._epochs = epochs
        self._growth = growth
        self._second_cluster = second_cluster

    @property
    def features(self) -> Set[str]:
        return self._cluster_view.features

    def handle(self, request: Request, respond: Respond) -> Abandon | None:
        if (feature := feature_of(request)) and feature not in self._cluster_view.features:
            respond(not_upgraded(feature))
            return None
        if refusal := self._second_cluster.refusal(request, self._catalog.state.named):
            respond(refusal)
            return None
        match request:
            case _ if isinstance(request, PartitionRequest):
                try:
                    return self._handle_records(request, respond)
                except Exception as error:
                    if (running := self._replicas.running(request.partition)) is None:
                        raise
                    running.fail(error)  # that replica starts again, and the others go on
                    respond(Failure(Code.INTERRUPTED, f"{running.label} has had an error"))
            case Locate():
                self._controller.locate(request, respond)
            case ListTopics():
                self._controller.list_topics(respond)
            case CreateTopic():
                self._controller.create_topic(request, respond)
            case AlterTopic():
                self._growth.guard(request, partial(self._controller.alter_topic, request, respond), respond)
            case CheckAdmin():  # it has passed the check of rights to get here
                respond(Done())
            case DeleteTopic():
                return self._controller.delete_topic(request, respond)
            case TransferLeader():
                self._controller.transfer_leader(request, respond)
            case MoveReplicas():
                return self._controller.move_replicas(request, respond)
            case GetDigests():
                self._digester.handle(request, respond)
            case Rebalance() | RemoveBroker() | ListMoves() | CancelMoves():
                self._operations.handle(request, respond)
            case ForceRecover():
                self._forced_recovery.handle(request, respond)
            case GetLayout():
                self._status_collector.layout(request.topics, respond)
            case GetStatus():
                self._status_collector.survey(respond)
            case CommitPositions() if doubts := [it for it in request.positions if self._may_not_exist(it.partition)]:
                return self._refuse_unknown(doubts[0].partition, respond)
            case _ if isinstance(request, GroupRequest):
                return self._coordinator.handle(request, respond)
        return None

    def topic_name(self, topic_id: str) -> str | Failure:
        topic = self._catalog.state.topics.get(topic_id)
        return topic.name if topic else self._why_unknown(topic_id)

    def leader_of(self, partition: PartitionId) -> int | None:
        return self._cluster_view.leader_of(partition)

    def addresses_of(self, broker: int) -> Sequence[Address]:
        return self._cluster_view.addresses_of(broker)

    def _handle_records(self, request: PartitionRequest, respond: Respond) -> Abandon | None:
        running = self._replicas.running(request.partition)
        if running is None:
            if self._may_not_exist(request.partition):
                return self._refuse_unknown(request.partition, respond)
            respond(self._why_not_here(request))
        elif recovering := self._epochs.advance(running):
            respond(recovering)
        elif isinstance(request, Append):
            running.append(request, respond)
        elif isinstance(request, ForgetSources):
            forget_sources(running, request.names, respond)
        elif isinstance(request, (Summarize, ListSources, Restore)):
            serve_backup(running, self._catalog.state.placement(request.partition), request, respond)
        elif running.machine.state.restoring:  # the leader may know that it has ended
            respond(being_restored(running.machine.topic, Code.NOT_LEADER))
        elif isinstance(request, Positions):
            running.positions(request, with_cuts(running, respond))
        elif answer := answer_other_epoch(running, request):
            respond(answer)
        else:
            return running.fetch(request, with_cuts(running, respond))
        return None

    def _may_not_exist(self, partition: PartitionId) -> bool:
        """Its topic has no such number here, and no broker says that it leads it."""
        state = self._catalog.state
        topic = state.topics.get(partition.topic_id)
        return bool(topic and not topic.deleting and not state.placement(partition) and not self.leader_of(partition))

    def _refuse_unknown(self, partition: PartitionId, respond: Respond) -> Abandon:
        """It may have been added only just now, so the refusal is final only on the word of the catalog's quorum."""
        waiting = [respond]

        def confirmed(current: bool) -> None:
            failure = self._not_heard_of(partition)
            if current and self._may_not_exist(partition):
                topic = self._catalog.state.topics[partition.topic_id].describe()
                failure = Failure(Code.REJECTED, no_such_partition(topic, partition.number))
            if waiting:
                waiting.pop()(failure)

        self._catalog.confirm(confirmed)
        return waiting.clear

    def _not_heard_of(self, partition: PartitionId) -> Failure:
        return Failure(Code.NOT_LEADER, f"broker {self._cluster_view.me} has not heard of partition {partition.number}")

    def _why_unknown(self, topic_id: str) -> Failure:
        if topic_id in self._catalog.state.deleted or topic_id == CATALOG.topic_id:
            return Failure(Code.TOPIC_NOT_FOUND, "the topic has been deleted")
        return Failure(Code.NOT_LEADER, f"broker {self._cluster_view.me} has not heard of the topic")

    def _why_not_here(self, request: PartitionRequest) -> Failure:
        state, partition, me = self._catalog.state, request.partition, self._cluster_view.me
        if (topic := state.topics.get(partition.topic_id)) is None:
            return self._why_unknown(partition.topic_id)
        if topic.deleting:
            return deleted(topic.name)
        if (placement := state.placement(partition)) is None:  # its leader has heard of it first
            return self._not_heard_of(partition)
        if supervisor := self._replicas.hosted.get(partition):
            return Failure(Code.NOT_LEADER, supervisor.problem)
        label = f"{topic.name}/{partition.number}"
        local = isinstance(request, Fetch | Positions) and request.consistency is Consistency.LOCAL
        if local and placement.member_on(me) is None:
            return Failure(Code.REJECTED, f"broker {me} has no copy of {label} to read: ask one of {placement.brokers}")
        return no_leader(label)
