"""A commit must outlive the worst that could happen next: a power cut everywhere, and any election after it."""

from pathlib import PurePath
from types import SimpleNamespace

import msgspec

from quorumlog.partitions.storage.directory import SEGMENT_SUFFIX
from quorumlog.partitions.storage.frames import InMemory
from quorumlog.partitions.storage.names import WAL_FILE
from quorumlog.partitions.storage.wal import read_wal

from .violation import Violation


def has_majorities(configuration, agrees):
    """Counted here, and not by the product, whose counting is under test."""
    halves = [half for half in (configuration.voters, configuration.outgoing) if half]
    return bool(halves) and all(2 * sum(map(agrees, half)) > len(half) for half in halves)


def check_on_majority_of_disks(cluster, ledger, entry, configuration):
    """It looks at the platters, so what is only in a cache, or in a file whose name is not synced, does not count."""
    encoded = msgspec.msgpack.encode(entry)

    def holds(member):
        machine = cluster[member.broker]
        row = machine.metastore.row(ledger.partition)
        if row and row.retired and getattr(ledger.machine.state, "sealed", False):
            return True  # it acknowledged the entry, and then heard that the topic is deleted
        directory = PurePath(machine.settings.data, "replicas", f"{ledger.partition}-{member.incarnation:016x}")
        files = machine.disk.durable_files(directory)
        if any(encoded in contents for name, contents in files.items() if name.endswith(SEGMENT_SUFFIX)):
            return True
        if logged := any(encoded in tail.data and tail.segment in files for tail in _logged_tails(machine, directory)):
            cluster.trace.count("commit in a write-ahead log")
        return logged

    def counts(member):
        """A member that is lost may have acknowledged it first. And of two, the other then counts alone."""
        if holds(member) or not cluster.referee.is_lost(ledger.partition, member):
            return holds(member)
        pairs = [half for half in (configuration.voters, configuration.outgoing) if len(half) == 2 and member in half]
        if pairs and all(any(map(holds, pair)) for pair in pairs):
            cluster.trace.count("commit by one of two")
            return True
        return cluster.referee.has_acknowledged(ledger.partition, member, entry.index)

    if not has_majorities(configuration, holds) and not has_majorities(configuration, counts):
        holders = [member.broker for member in configuration.members if holds(member)]
        details = f"entry {entry.index} of {ledger.label} is on the disks of {holders}, under {configuration}"
        raise Violation("a commit is durable on a majority", details)


def _logged_tails(machine, directory):
    """What the write-ahead log would give the replica after a power cut."""
    root = PurePath(machine.settings.data)
    contents = bytes(machine.disk.durable_files(root).get(WAL_FILE, b""))
    tails = read_wal(SimpleNamespace(read=InMemory(contents).read, size=contents.__len__), root / WAL_FILE).tails
    counts = [int(name[:20]) for name in machine.disk.durable_files(directory) if name.endswith(".truncations")]
    return [it for it in tails if (it.directory, it.truncations) == (directory.name, max(counts, default=0))]


def check_nobody_could_win_without(ledger, logs):
    """`logs` are those of the running replicas. Each voter is taken to have lost what it has not yet synced."""
    for rival, log in logs.items():
        if ledger.is_held_by(log, ledger.commit_index) or not log.configuration.is_voter(rival):
            continue
        claim = log.last_term, log.last_index
        supporters = {member for member, other in logs.items() if member == rival or _would_grant(other, claim)}
        if has_majorities(log.configuration, supporters.__contains__):
            details = f"{rival} could win {ledger.label} without committed entry {ledger.commit_index}"
            raise Violation("no election can undo a commit", details)


def _would_grant(log, claim):
    term = log.term_at(log.durable_index)
    return term is not None and (term, log.durable_index) <= claim
