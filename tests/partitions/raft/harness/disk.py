"""A model of one replica's disk. Whatever a test holds back stays queued until it is finished by hand."""

from collections import deque

from quorumlog.partitions.raft.entries import ConfigurationEntry, TermStart
from quorumlog.partitions.raft.log import RaftLog
from quorumlog.partitions.raft.writes import AppendToLog, CompactLog, ReplaceLog, TruncateLog


class StoredLog:
    def __init__(self, snapshot, entries):
        self.snapshot = snapshot
        self.entries = list(entries)

    @property
    def last_index(self):
        return self.snapshot.index + len(self.entries)

    def between(self, first_index, last_index):
        return self.entries[first_index - self.snapshot.index - 1 : last_index - self.snapshot.index]

    def term_at(self, index):
        if index == self.snapshot.index:
            return self.snapshot.term
        return self.between(index, index)[0].term if self.snapshot.index < index <= self.last_index else None

    def configuration_at(self, index):
        changes = [e for e in self.between(self.snapshot.index + 1, index) if isinstance(e, ConfigurationEntry)]
        return (changes[-1] if changes else self.snapshot).configuration

    def change(self, change, saved_snapshots):
        match change:
            case AppendToLog(entries):
                assert entries[0].index == self.last_index + 1, "an append left a gap or stored an entry twice"
                self.entries += entries
            case TruncateLog(index):
                self.entries = self.between(self.snapshot.index + 1, index - 1)
            case CompactLog(index):
                self.entries = self.between(index + 1, self.last_index)
                self.snapshot = saved_snapshots[index]
            case ReplaceLog(snapshot):
                self.snapshot, self.entries = snapshot, []

    def recover(self, commit_index):
        terms = [TermStart(self.snapshot.index, self.snapshot.term)]
        for entry in self.entries:
            if entry.term > terms[-1].term:
                terms.append(TermStart(entry.index, entry.term))
        tail = self.between(commit_index + 1, self.last_index)
        return RaftLog(terms, commit_index, self.configuration_at(commit_index), tail)


class Jobs(deque):
    """Work that finishes in order: by itself, unless it is `held`."""

    held = False


class Disk:
    def __init__(self, snapshot, entries, term):
        self.log = StoredLog(snapshot, entries)
        self.saved_snapshots = {}
        self.term, self.vote = term, None
        self.commit_index = snapshot.index
        self.writes, self.votes, self.loads = Jobs(), Jobs(), Jobs()

    def save_vote(self, term, vote):
        assert term >= self.term, "a durable term fell"
        assert term > self.term or self.vote in (None, vote), "a durable vote changed"
        self.term, self.vote = term, vote

    def lose_power(self):
        self.writes, self.votes, self.loads = Jobs(), Jobs(), Jobs()
