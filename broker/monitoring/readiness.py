"""Whether this broker has caught up since it was away, so that the next one can be taken down.

A replica proves it with a linearizable read of its own, and the proof stands until the replica stops or the broker is
cut off. So another broker's death takes nobody's readiness away, and a probe of a settled broker sends no message.
"""

import math
from collections import Counter
from functools import partial
from typing import Any

from quorumlog.broker.catalog.catalog import Catalog
from quorumlog.broker.peers.cluster_view import ClusterView
from quorumlog.broker.peers.registry import ReplicaRegistry
from quorumlog.partitions.replica.replica import Replica
from quorumlog.protocol.ids import CATALOG, PartitionId
from quorumlog.runtime.clock import Clock

_PROOFS_AT_ONCE = 256
_LEADERLESS_TIMEOUTS = 3  # after this many election timeouts, a partition's leader is no longer waited for


class Readiness:
    def __init__(
        self,
        catalog: Catalog,
        registry: ReplicaRegistry,
        cluster_view: ClusterView,
        clock: Clock,
        election_timeout_s: float,
    ) -> None:
        self._catalog = catalog
        self._registry = registry
        self._cluster_view = cluster_view
        self._clock = clock
        self._max_wait_s = _LEADERLESS_TIMEOUTS * election_timeout_s
        self._owed: set[PartitionId] | None = None  # known once the catalog has caught up
        self._proofs: dict[Replica[Any], int] = {}  # the index that each must have on its disk
        self._asking: set[Replica[Any]] = set()
        self._leaderless_since_s: dict[PartitionId, float] = {}
        self._sessions: dict[int, object] = {}

    def objection(self) -> str | None:
        """Why the broker is not ready. Anyone may ask, so it names no topic.

        This sends for the proofs that are missing, so a later call may know more.
        """
        self._notice_return()
        if self._owed is None and (reason := self._shortfall(CATALOG, [])):
            return f"the catalog is {reason}: it needs a majority of the brokers up and in touch"
        wanted = self._wanted()
        if self._owed is None:
            self._owed = set(wanted)
        reasons: Counter[str | None] = Counter()
        for partition, voters in wanted.items():
            if partition in self._owed:
                reasons[self._shortfall(partition, voters)] += 1
            elif (running := self._registry.find_running(partition)) and _votes_in_full(running):
                # A new topic must not make every broker unready at once. It is only watched from now on.
                self._owed.add(partition)
                self._proofs[running] = 0
        self._owed &= wanted.keys()
        self._proofs = {replica: index for replica, index in self._proofs.items() if not replica.stopped}
        found = ", ".join(f"{count} {reason}" for reason, count in reasons.items() if reason)
        return f"of {len(wanted)} replicas: {found}; `quorumlog status` says which" if found else None

    def _notice_return(self) -> None:
        """Begin afresh when a majority is in touch again. While it is not, the fault may as well be the others'."""
        sessions, brokers = self._cluster_view.claims, len(self._catalog.brokers)
        if 2 * len(sessions) > brokers:
            # Each session has claims of its own, so these show a break that fell between two probes.
            unbroken = sum(claims is self._sessions.get(broker) for broker, claims in sessions.items())
            if 2 * unbroken <= brokers:
                self._owed = None
                self._proofs.clear()
                self._leaderless_since_s.clear()
            self._sessions = dict(sessions)

    def _wanted(self) -> dict[PartitionId, list[int]]:
        """The partitions that count on this broker, and the brokers that should be their voters."""
        wanted = {it: list(self._catalog.leader_order()) for it in self._registry if it.topic_id == CATALOG.topic_id}
        for topic in self._catalog.state.topics.values():
            for partition, placement in [] if topic.deleting else topic.partitions():
                if placement.member_on(self._cluster_view.me):
                    wanted[partition] = placement.brokers
        return wanted

    def _shortfall(self, partition: PartitionId, voters: list[int]) -> str | None:
        if (replica := self._registry.find_running(partition)) is None:
            return "not running"
        status = replica.status()
        if status.disk_stalled:
            return "hung on the disk"
        if replica not in self._proofs:
            self._ask(replica)
            if voters and self._has_nobody_to_follow(partition, voters):
                return None
        if status.durable_index < self._proofs.get(replica, math.inf):
            return "not caught up"
        if self._cluster_view.me in voters and not _votes_in_full(replica):
            return "not yet voting"
        return None

    def _ask(self, replica: Replica[Any]) -> None:
        led = self._cluster_view.leader_of(replica.id) is not None
        if led and replica not in self._asking and len(self._asking) < _PROOFS_AT_ONCE:
            self._asking.add(replica)
            replica.confirm(partial(self._answered, replica))

    def _answered(self, replica: Replica[Any], current: bool) -> None:
        self._asking.remove(replica)
        if current:
            self._proofs[replica] = replica.status().commit_index

    def _has_nobody_to_follow(self, partition: PartitionId, voters: list[int]) -> bool:
        """A partition that is down through no fault of this broker's must not keep the rest out of service."""
        in_touch = sum(broker in self._cluster_view.claims for broker in voters)
        may_be_led_out_of_sight = len(voters) / 2 < in_touch < len(voters)
        if may_be_led_out_of_sight or self._cluster_view.leader_of(partition) is not None:
            self._leaderless_since_s.pop(partition, None)
            return False
        now_s = self._clock.now()
        return now_s - self._leaderless_since_s.setdefault(partition, now_s) >= self._max_wait_s


def _votes_in_full(replica: Replica[Any]) -> bool:
    """Until a joint configuration ends, its old half needs a majority too, and a newcomer is no help to that."""
    configuration = replica.configuration
    return replica.me in (configuration.outgoing or configuration.voters)
