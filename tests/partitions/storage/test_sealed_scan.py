"""The term that a lost entry is given is the one that it had, or the journal does not open."""

from contextlib import suppress
from itertools import product

import pytest

from quorumlog.partitions.raft.entries import ApplicationEntry, ConfigurationEntry, InitialEntry
from quorumlog.partitions.raft.writes import AppendToLog, SaveSnapshot
from quorumlog.partitions.storage.recovery import NeedsCopy
from quorumlog.protocol.batch import Envelope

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
            batch = Envelope(first_position=position).wrap(b"")
            lowest = 1000 if kind == "restore" else position
            position = lowest + (kind == "records")
            yield ApplicationEntry(index, term, lowest, position - 1, 1000, 500, index == len(kinds), [batch])


async def terms_after_loss(entries, sealed):
    """None if the journal stays shut."""
    machine = await Machine.with_replica()
    machine.journal.write([AppendToLog(entries[:LOST_INDEX])], 0)
    [path] = machine.paths(".log")
    last_offset = len(machine.disk.files()[path]) - 1
    sealing = [SaveSnapshot(snapshot(len(entries) - 1, entries[-2].term))] if sealed else []
    machine.journal.write([AppendToLog(entries[LOST_INDEX:]), *sealing], len(entries))
    machine.stop()
    machine.flip(path, last_offset)
    if sealed:
        machine.disk.remove(path.with_suffix(".index"))

    storage = await machine.open_storage()
    with suppress(NeedsCopy):
        return storage.open_journal(storage.replicas[PARTITION], id, id, {LOST_INDEX})[1].terms
    return None


@pytest.mark.parametrize(("lost", "following"), list(product(KINDS, KINDS)))
async def test_term_is_exact_or_the_journal_stays_shut(lost, following):
    entries = list(entries_of(["election", "records", lost, following, "records"]))
    terms = await terms_after_loss(entries, sealed=True)
    assert terms == Log(entries=entries).terms or (terms is None and lost != "records")


@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.parametrize("following", [[], ["note"], ["election"]], ids=str)
@pytest.mark.parametrize("lost", KINDS[1:])
async def test_jump_of_a_restore_does_not_pass_for_lost_records(lost, following, sealed):
    entries = list(entries_of(["election", "note", lost, *following, "restore", "records"]))
    terms = await terms_after_loss(entries, sealed)
    # A segment that is replayed must not go without what may have been a change of members.
    assert terms is None or (sealed and terms == Log(entries=entries).terms)


@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.parametrize("lost", ["records", "restore"])
async def test_first_records_of_a_log_may_be_lost(lost, sealed):
    entries = list(entries_of(["election", "note", lost, "election", "records", "records"]))
    assert await terms_after_loss(entries, sealed) == Log(entries=entries).terms
