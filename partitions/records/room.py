"""Whether a topic's replica has disk space for more records. Entries without records always have."""

from quorumlog.partitions.raft.entries import ApplicationEntry, Entry, Member, entry_bytes
from quorumlog.partitions.raft.log import RaftLog
from quorumlog.partitions.raft.messages import AppendEntries, Message
from quorumlog.partitions.replica.host import Host
from quorumlog.protocol.replies import Code, Failure


class Room:
    def __init__(self, host: Host, label: str, me: Member, log: RaftLog) -> None:
        self._host = host
        self._space = host.maintenance.space
        self._label = label
        self._me = me
        self._log = log
        self._starved_term = 0  # in which this follower has last dropped records

    def refusal(self, size_bytes: int) -> Failure | None:
        """At the leader. What no majority can store must not get into the log, where a deletion would wait for it."""
        if self._space.short_peers and (short := self._short_followers()):
            why = f"no majority of its replicas has disk space (short of it: broker {', '.join(map(str, short))})"
        elif self._space.take(size_bytes):
            return None
        else:
            why = f"broker {self._me.broker} is short of disk space: {self._space.describe()}"
        self._host.maintenance.counters.appends_refused_for_space += 1
        return Failure(Code.UNAVAILABLE, f"{self._label} takes no appends until space is freed: {why}")

    def admits(self, message: Message) -> bool:
        """At a follower. Raft takes a dropped message for a lost one, and sends it again."""
        if type(message) is not AppendEntries:
            return True
        # To refuse what follows dropped entries would have them all sent again at every heartbeat.
        if message.term == self._starved_term and self._space.short and message.previous_index > self._log.last_index:
            return False
        size_bytes = sum(map(_record_bytes, message.entries))
        if not size_bytes or self._space.take_as_follower(size_bytes):
            return True
        self._starved_term = message.term
        return False

    def _short_followers(self) -> list[int]:
        """Nothing, if a majority can do without them."""
        configuration, short = self._log.configuration, self._space.short_peers
        unable = {*short, *self._host.links.unreachable()}
        if configuration.has_quorum(lambda member: member.broker not in unable):
            return []
        return sorted(member.broker for member in configuration.members if member.broker in short)


def _record_bytes(entry: Entry) -> int:
    has_records = isinstance(entry, ApplicationEntry) and entry.highest_position >= entry.lowest_position
    return entry_bytes(entry) if has_records else 0
