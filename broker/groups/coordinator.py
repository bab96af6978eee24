"""Answers requests about groups. The coordinator is whichever broker leads the groups' system partition."""

from functools import partial

from quorumlog.broker.catalog.catalog import Catalog
from quorumlog.partitions.raft.settings import RaftSettings
from quorumlog.partitions.replica.host import Host
from quorumlog.partitions.replica.proposals import no_leader
from quorumlog.partitions.replica.system_partition import SystemPartition
from quorumlog.partitions.storage.metastore import Founding
from quorumlog.protocol import requests
from quorumlog.protocol.epochs import Cuts, current_epoch
from quorumlog.protocol.errors import Rejected
from quorumlog.protocol.features import Feature
from quorumlog.protocol.groups import GroupView, Phase
from quorumlog.protocol.ids import GROUPS, PartitionId
from quorumlog.protocol.limits import MAX_GROUPS, check_group_name
from quorumlog.protocol.replies import Abandon, Code, Done, Failure, Groups, Respond

from . import state
from .group import GroupMembership


class Coordinator:
    """Runs the groups' membership while this broker leads `store`, and refuses their requests while it does not."""

    def __init__(self, host: Host, founding: Founding, settings: RaftSettings, catalog: Catalog) -> None:
        self.store = SystemPartition(GROUPS, "the coordinator of groups", state.GroupsMachine, host, founding, settings)
        self._catalog = catalog
        self._host = host
        self._leadership: int | None = None  # the term in which this broker coordinates
        self._groups: dict[str, GroupMembership] = {}  # those that have members, or have only just lost the last
        self._deletions_seen = 0
        self.store.watchers.append(self._follow_leadership)
        catalog.watchers.append(self._follow_catalog)

    def handle(self, request: requests.GroupRequest | requests.ListGroups, respond: Respond) -> Abandon | None:
        if self._leadership is None:
            respond(no_leader(self.store.label))
            return None
        if isinstance(request, requests.ListGroups):
            self.store.when_current(partial(self._list, respond), respond)
            return None
        try:
            check_group_name(request.group)
        except Rejected as error:
            respond(Failure(Code.REJECTED, str(error)))
            return None
        name, group = request.group, self._groups.get(request.group)
        match request:
            case requests.JoinGroup():
                return self._join(request, respond)
            case requests.SyncGroup() if group:
                return group.sync(request, respond)
            case requests.GroupHeartbeat() if group:
                return group.heartbeat(request, respond)
            case requests.LeaveGroup():
                if group:
                    group.remove(request.member)
                respond(Done())
            case requests.DescribeGroup():
                self.store.when_current(partial(self._describe, name, respond), respond)
            case requests.DeleteGroup() | requests.CommitPositions(member="") if group and group.members:
                respond(state.has_members(name))
            case requests.DeleteGroup():
                self.store.submit(state.RemoveGroup(name), respond)
            case requests.CommitPositions(_, member) if not member or (group and member in group.members):
                if member and group and (refusal := group.refuse_commit(request.generation)):
                    respond(refusal)
                    return None
                deleted = self._catalog.state.deleted  # these would come back after they had been forgotten
                positions = [it for it in request.positions if it.partition.topic_id not in deleted]
                fields = name, member, request.generation, positions, request.rewind
                if member or Feature.SOURCES not in self._host.features:
                    self.store.submit(state.Commit(*fields), respond)
                else:
                    self.store.submit(state.ResetPositions(*fields, self._host.random.randrange(1, 2**48)), respond)
            case _:
                respond(state.unknown_member(name))
        return None

    def rewind(self, partition: PartitionId, cuts: Cuts) -> None:
        """A forced recovery has cut the partition's log, and its leader serves nobody until this has committed.

        Members know positions from before the cut, so they are dropped first, and can commit none of those afterwards.
        """
        if self._leadership is None or self.store.state.epochs.get(partition) == current_epoch(cuts):
            return
        topic = self._catalog.state.topics.get(partition.topic_id)
        for group in list(self._groups.values()):
            has_position = partition in self.store.state.group(group.name).positions
            if has_position or group.may_hold(partition.topic_id, topic.name if topic else None):
                group.remove(*group.members)
        self.store.take_report(state.Rewind(partition, cuts))

    def _join(self, request: requests.JoinGroup, respond: Respond) -> Abandon | None:
        stored = self.store.state.groups
        is_new = request.group not in self._groups and request.group not in stored
        if is_new and len(stored) + sum(name not in stored for name in self._groups) >= MAX_GROUPS:
            respond(state.too_many_groups())
            return None
        group = self._groups.get(request.group) or self._load(request.group)
        abandon = group.join(request, respond)
        if group.members:
            self._groups[group.name] = group
        return abandon

    def _load(self, name: str) -> GroupMembership:
        return GroupMembership(name, self.store, self._host.clock, partial(self._groups.pop, name))

    def _list(self, respond: Respond) -> None:
        names = sorted(self.store.state.groups.keys() | self._groups.keys())
        respond(Groups([self._view(name, whole=False) for name in names]))

    def _describe(self, name: str, respond: Respond) -> None:
        known = name in self.store.state.groups or name in self._groups
        respond(Groups([self._view(name, whole=True)] if known else []))

    def _view(self, name: str, *, whole: bool) -> GroupView:
        stored, group = self.store.state.group(name), self._groups.get(name)
        deleted = self._catalog.state.deleted
        positions = [it for it in stored.positions.values() if it.partition.topic_id not in deleted] if whole else []
        if group is None:
            return GroupView(name, Phase.EMPTY, stored.generation.number, stored.generation.kind, "", [], positions)
        members = group.views() if whole else []
        return GroupView(name, group.phase, group.generation, group.kind, group.protocol, members, positions)

    def _follow_leadership(self) -> None:
        running = self.store.supervisor.running
        leadership = running.status().term if running and running.established else None
        if leadership == self._leadership:
            return
        self._leadership, self._deletions_seen = leadership, 0
        for group in self._groups.values():
            group.close(no_leader(self.store.label))
        self._groups.clear()
        if leadership:
            stored = self.store.state.groups
            self._groups.update({name: self._load(name) for name, group in stored.items() if group.generation.members})
            self._follow_catalog()

    def _follow_catalog(self) -> None:
        self.store.set_priorities(self._catalog.leader_order())
        deleted = self._catalog.state.deleted
        if self._leadership and len(deleted) != self._deletions_seen:
            self._deletions_seen = len(deleted)
            in_use = {partition.topic_id for group in self.store.state.groups.values() for partition in group.positions}
            in_use.update(partition.topic_id for partition in self.store.state.epochs)
            if gone := sorted(in_use & deleted.keys()):
                self.store.take_report(state.ForgetTopics(gone))
