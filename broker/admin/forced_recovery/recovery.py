"""`cluster force-recover`: going on without brokers that are lost for good, where they held a majority.

Nothing is remembered between attempts. Each takes stock of the surviving brokers, does the first of these steps that is
not yet done, and tells the client to ask again.

1. Every survivor fences the lost brokers, on its disk. Only then is it safe to decide anything without them.
2. A stranded system partition's freshest copy seizes it. Other copies are set aside, since they may disagree with it.
3. The catalog, which now has a leader, drops the lost brokers and names an heir for each other stranded partition.
4. Each heir begins a new epoch: see epochs.py.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import PurePath

from quorumlog.broker.catalog.catalog import Catalog
from quorumlog.broker.catalog.model import PlacementReset, WriteOff
from quorumlog.broker.catalog.moves import member_for
from quorumlog.broker.peers.calls import PeerCalls
from quorumlog.broker.peers.cluster_view import ClusterView
from quorumlog.broker.peers.recovery_wire import (
    RecoveryAction,
    RecoveryOrder,
    RecoveryQuery,
    RecoveryReply,
    ReplicaCopy,
)
from quorumlog.partitions.raft.entries import Member
from quorumlog.partitions.replica.proposals import no_leader
from quorumlog.partitions.storage.replica_store import parse_name
from quorumlog.protocol.ids import CATALOG, SYSTEM, PartitionId
from quorumlog.protocol.membership import Loss, label_of
from quorumlog.protocol.replies import Code, Done, Failure, Losses, Reply, Respond
from quorumlog.protocol.requests import ForceRecover

_Stock = dict[int, RecoveryReply]


class ForcedRecovery:
    """`attend` carries out an recovery query on this broker."""

    def __init__(
        self,
        catalog: Catalog,
        cluster_view: ClusterView,
        calls: PeerCalls,
        attend: Callable[[RecoveryQuery], RecoveryReply],
        max_wait_s: float,
    ) -> None:
        self._catalog = catalog
        self._cluster_view = cluster_view
        self._calls = calls
        self._attend = attend
        self._max_wait_s = max_wait_s

    def handle(self, request: ForceRecover, respond: Respond) -> None:
        def answered(stock: _Stock, complete: bool) -> None:
            respond(
                self._step(stock, request)
                if complete
                else _wait("a broker that is in touch has not said what it holds")
            )

        self._calls.call_all(RecoveryQuery, self._attend, self._max_wait_s, answered)

    def _tell_all(self, recovery_query: RecoveryQuery) -> None:
        """Its id is 0, so the answers are dropped: the next attempt takes stock afresh."""
        self._calls.tell_all(recovery_query)
        self._attend(recovery_query)

    def _step(self, stock: _Stock, request: ForceRecover) -> Reply:
        state = self._catalog.state
        if stock.keys() != self._cluster_view.present.keys():
            return _wait("a broker has just come or gone")
        if doubt := _doubt(stock):
            return doubt
        copies: dict[PartitionId, list[ReplicaCopy]] = defaultdict(list)
        for copy in (copy for inventory in stock.values() for copy in inventory.copies):
            copies[copy.partition].append(copy)
        system = [it for it in SYSTEM if _is_stranded(copies[it], stock)]
        if not system:
            if not self._catalog.established:
                return no_leader(self._catalog.label)
            if behind := [n for n, it in stock.items() if it.renewing or it.revision < state.revision]:
                return _wait(f"broker {behind[0]} is catching up with the catalog")
        topics = [it for it, _ in state.placements() if it not in SYSTEM and _is_stranded(copies[it], stock)]

        peers = [*self._cluster_view.known.values(), *(entry.peer for entry in state.brokers.values())]
        lost = sorted({peer.broker for peer in peers if peer.broker not in stock})
        # A survivor's former disk is lost too, and would otherwise be free to come back with its old majority.
        heard_of = {peer.disk_id for peer in peers}.union(*(inventory.disk_ids for inventory in stock.values()))
        disk_ids = sorted(heard_of - {entry.disk_id for entry in self._cluster_view.present.values()})
        if not system and not topics and self._cluster_view.fenced.keys().isdisjoint(disk_ids):
            return next((_wait(it.finishing) for it in stock.values() if it.finishing), Done())
        losses = [_loss(state.name_of(it), it, copies[it]) for it in system + topics]
        labels = {label_of(loss.topic, loss.partition) for loss in losses}
        if not (set(lost) <= set(request.brokers) and labels <= set(request.partitions)):
            return Losses(lost, losses)

        if not all(set(disk_ids) <= set(inventory.fenced) for inventory in stock.values()):
            self._tell_all(RecoveryQuery(0, fence=disk_ids))
            return _wait("the surviving brokers are fencing the lost ones")
        unread = [heir for it in system or topics if (heir := _heir(copies[it])) and not heir.last_index]
        if unread:
            return self._read(unread)
        return self._seize(system, copies) if system else self._write_off(lost, topics, copies, stock)

    def _read(self, heirs: list[ReplicaCopy]) -> Reply:
        """These have files and no log to show: they have been set aside, or are damaged and must be first."""
        orders = []
        for heir in heirs:
            if heir.salvage_failed and not heir.damaged:
                cure = "move it out of the data directory, restart that broker, and run this again to go on without it"
                return Failure(Code.REJECTED, f"broker {heir.member.broker} cannot read {heir.aside}: {cure}")
            if not heir.damaged or heir.beyond_repair:  # with nobody left to ask, it may yet start without the damage
                orders.append(RecoveryOrder(RecoveryAction.FORGET if heir.damaged else RecoveryAction.SALVAGE, heir))
        self._tell_all(RecoveryQuery(0, orders=orders))
        return _wait("copies that are damaged or had been set aside are being read")

    def _seize(self, partitions: list[PartitionId], copies: dict[PartitionId, list[ReplicaCopy]]) -> Reply:
        orders = []
        for partition in partitions:
            heir = _heir(copies[partition])
            if heir is None and partition == CATALOG:
                return Failure(
                    Code.REJECTED, "no surviving broker has the catalog: restore a backup into a new cluster"
                )
            heir = heir or copies[partition][0]
            orders += [
                RecoveryOrder(RecoveryAction.SEIZE if it is heir else RecoveryAction.FORGET, it)
                for it in copies[partition]
                if it is heir or it.last_index or it.damaged
            ]
        self._tell_all(RecoveryQuery(0, orders=orders))
        return _wait("the catalog and the groups are being recovered")

    def _write_off(
        self, lost: list[int], stranded: list[PartitionId], copies: dict[PartitionId, list[ReplicaCopy]], stock: _Stock
    ) -> Reply:
        state = self._catalog.state
        resets: list[PlacementReset] = []
        survivors = [state.brokers[n] for n in state.staying if n in stock]
        if not survivors:
            return Failure(
                Code.REJECTED, "every surviving broker is being removed: run `quorumlog cluster cancel` first"
            )
        for partition, placement in state.placements():
            here, seizure = copies[partition], placement.seizure
            seen = max((max(copy.version, copy.configuration.version) for copy in here), default=0)
            version, heir = max(seen, placement.version) + 1, _heir(here)
            if partition in stranded:
                if seizure and any(
                    it.member in seizure.voters and it.configuration.version < seizure.version for it in here
                ):
                    continue  # its heir has been named, and is about to seize it
                new = member_for(survivors[len(resets) % len(survivors)], version)
                resets.append(
                    PlacementReset(partition, version, (heir.member if heir else new,), seize=True, empty=not heir)
                )
            elif heir and seen > placement.version:  # the catalog has lost a move, and would undo it by deleting
                voters = max(here, key=lambda copy: copy.freshness).configuration.voters
                resets.append(PlacementReset(partition, version, voters, tuple(it.member for it in here)))
        self._catalog.take_report(WriteOff(lost, resets, state.revision))
        return _wait("the partitions are being recovered")


def _wait(reason: str) -> Failure:
    return Failure(Code.UNAVAILABLE, reason)


def _doubt(stock: _Stock) -> Failure | None:
    """A copy that is missed could be the freshest, and a broker that another can reach is not lost."""
    for broker, inventory in stock.items():
        if inventory.opening:
            return _wait(inventory.opening)
        if unasked := [n for n in inventory.in_touch if n not in stock]:
            return _wait(f"broker {unasked[0]} is in touch with broker {broker}, but not with all: mend the network")
    return None


def _is_stranded(copies: Sequence[ReplicaCopy], stock: _Stock) -> bool:
    """Whether none of the copies could win an election among them."""
    held = {copy.member: copy for copy in copies if not copy.damaged}

    def could_win(candidate: ReplicaCopy) -> bool:
        def grants(voter: Member) -> bool:
            return voter in held and held[voter].freshness <= candidate.freshness

        configuration = candidate.configuration
        forgotten = [it for it in configuration.members if it.broker in stock and it not in held]
        return configuration.is_voter(candidate.member) and configuration.without_lost(forgotten).has_quorum(grants)

    return not any(map(could_win, copies))


def _heir(copies: Sequence[ReplicaCopy]) -> ReplicaCopy | None:
    """The freshest log, or failing any a damaged one, or else the replica whose broker has set aside the longest."""
    best = max(copies, key=lambda copy: (copy.freshness, copy.damaged, copy.aside_reach), default=None)
    if best and best.last_index:
        best = max((it for it in copies if _may_be_ahead(it, best)), key=lambda copy: copy.aside_reach, default=best)
    return best if best and (best.last_index or best.damaged or best.aside_reach) else None


def _may_be_ahead(copy: ReplicaCopy, best: ReplicaCopy) -> bool:
    """Whether what its broker has set aside must be read, and then compared with `best`.

    A learner may have been far from catching up. A voter may have been away while the other voters went on.
    """
    if not copy.aside_reach or copy.last_index or copy.damaged or copy.salvage_failed:
        return False
    is_voter = best.configuration.is_voter
    _, incarnation = parse_name(PurePath(copy.aside).stem) or (None, 0)
    return not is_voter(best.member) or is_voter(Member(copy.member.broker, incarnation))


def _loss(topic: str, partition: PartitionId, copies: Sequence[ReplicaCopy]) -> Loss:
    heir = _heir(copies)
    return Loss(
        topic, partition.number, heir.member.broker if heir else None, heir.end if heir and heir.last_index else None
    )
