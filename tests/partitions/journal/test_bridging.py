"""The term that a lost entry of an old segment is given is the one that it had, or the journal does not open."""

from contextlib import suppress
from itertools import product

import pytest

from quorumlog.partitions.journal.recovery import NeedsCopy
from quorumlog.partitions.raft.entries import ApplicationEntry, ConfigurationEntry, InitialEntry
from quorumlog.partitions.raft.writes import AppendToLog, SaveSnapshot

from .harness import PARTITION, Log, Machine, on_trio, snapshot

pytestmark = on_trio

KINDS = ["records", "note", "change", "election", "seizure"]
LOST_INDEX = 3


def entries_of(kinds):
    """The last opens a segment."""
    term = position = 0
    for index, kind in enumerate(kinds, 1):
        term += kind in ("election", "seizure")
        if kind == "election":
            yield InitialEntry(index, term)
        elif kind in ("change", "seizure"):
            yield ConfigurationEntry(index, term, snapshot(0).configuration)
        else:
            lowest, position = position, position + (kind == "records")
            yield ApplicationEntry(index, term, lowest, position - 1, 1000, 500, index == len(kinds), [b"batch"])


@pytest.mark.parametrize(("lost", "following"), list(product(KINDS, KINDS)))
async def test_term_is_exact_or_the_journal_stays_shut(lost, following):
    entries = list(entries_of(["election", "records", lost, following, "records"]))
    machine = await Machine.with_replica()
    machine.journal.write([AppendToLog(entries[:LOST_INDEX])], 0)
    [path] = machine.paths(".log")
    last_offset = len(machine.disk.files()[path]) - 1
    machine.journal.write([AppendToLog(entries[LOST_INDEX:]), SaveSnapshot(snapshot(4, entries[3].term))], 5)
    machine.stop()
    machine.flip(path, last_offset)
    machine.disk.remove(path.with_suffix(".index"))

    storage, terms = await machine.open_storage(), None
    with suppress(NeedsCopy):
        terms = storage.open_journal(storage.replicas[PARTITION], id, id, {LOST_INDEX})[1].terms
    assert terms == Log(entries=entries).terms or (terms is None and lost != "records")
