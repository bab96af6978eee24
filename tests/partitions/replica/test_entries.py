"""How a leader puts appends into entries and segments, and what it refuses."""

from random import Random

import pytest
import trio

from quorumlog import ValidationResult
from quorumlog.partitions.raft.entries import entry_bytes
from quorumlog.partitions.records.restoring import RestoreProposal
from quorumlog.partitions.records.state import RestoreNote, seal_batch
from quorumlog.partitions.replica import proposals
from quorumlog.partitions.replica.state_machine import encode_versioned
from quorumlog.protocol.batch import SEPARABLE, Envelope, Kind, pack_batch
from quorumlog.protocol.columns import Columns
from quorumlog.protocol.limits import MAX_PACKED_BYTES
from quorumlog.protocol.replies import Code, Done, Failure
from quorumlog.protocol.restoring import Begin
from quorumlog.runtime import fair_queue
from quorumlog.runtime.metrics import METRICS

from .rig import Answer, B, batch, entry, scripted

SIZE = len(batch())


def counts(rig):
    return [len(it.batches) for it in rig.entries()]


async def waiting_for_a_new_leader(rig, batches):
    """They all find the leader ready at the same moment."""
    await rig.elect(established=False)
    answers = [rig.propose(data) for data in batches]
    await rig.accept(B)
    return answers


@scripted()
async def test_entry_holds_all_that_waits_and_says_what_that_is(rig):
    await waiting_for_a_new_leader(rig, [batch(1, stamp_ms=30), batch(2, stamp_ms=50), batch(3, stamp_ms=40)])
    await rig.append(batch(4, stamp_ms=10))
    described = [(it.lowest_position, it.highest_position, it.newest_record_ms) for it in rig.entries()]
    assert described == [(0, 2, 50), (3, 3, 10)]
    assert rig.entries()[-1].append_ms == pytest.approx(rig.host.clock.wall_ms(), abs=2)


@scripted(max_append_bytes=2 * SIZE)
async def test_entry_ends_at_the_size_of_a_message_and_the_rest_follow_at_once(rig):
    await rig.elect(established=False)
    rig.disk_held = True  # so that no finished write wakes the replica
    for producer in range(9):
        rig.propose(batch(producer))
    await rig.accept(B)
    assert counts(rig) == [2, 2, 2, 2, 1]


@scripted()
async def test_entry_ends_at_the_size_of_a_segment(rig):
    rig.replica.max_segment_bytes = 2 * SIZE
    await waiting_for_a_new_leader(rig, map(batch, range(3)))
    assert counts(rig) == [2, 1]


@scripted(max_backlog_bytes=1)
async def test_appends_wait_while_the_backlog_is_full(rig):
    await rig.elect()
    for producer in range(3):
        await rig.append(batch(producer))
    assert counts(rig) == [1]
    await rig.accept(B)
    assert counts(rig) == [1, 2]


@scripted()
async def test_segment_opens_whenever_the_last_is_full_also_after_a_restart(rig):
    max_bytes = rig.replica.max_segment_bytes = 2 * entry_bytes(entry(0, 0, 0))
    await rig.elect()
    for producer in range(7):
        await rig.commit(batch(producer))
    assert [it.opens_segment for it in rig.entries()] == [False, False, True, False, True, False, True]
    await rig.restart()
    rig.replica.max_segment_bytes = max_bytes
    await rig.elect()
    for producer in (7, 8):
        await rig.commit(batch(producer))
    assert [it.opens_segment for it in rig.entries()] == [False, True]


@scripted()
async def test_roll_opens_one_segment_with_no_append_and_only_on_a_leader(rig):
    rig.replica.roll()
    await rig.elect()
    await rig.commit(batch(1))
    rig.replica.roll()
    await rig.settle()
    assert counts(rig) == [1, 0]
    await rig.commit(batch(2))
    assert [it.opens_segment for it in rig.entries()] == [False, True, False]


@scripted()
async def test_time_on_batches_is_the_date_and_does_not_jump_with_it(rig):
    await rig.elect()
    await rig.append(batch(1))
    rig.wall_offset_ms = 86_400_000
    await trio.sleep(0.5)
    await rig.append(batch(2))
    first, second = (Envelope.of(it.batches[0]).append_ms for it in rig.entries())
    assert (first, second - first) == (rig.entries()[0].append_ms, pytest.approx(500, abs=2))


@scripted()
async def test_batch_over_the_limit_is_rejected_before_it_is_queued(rig):
    await rig.elect(established=False)
    assert rig.propose(bytes(MAX_PACKED_BYTES + 1)).outcome == Code.REJECTED
    assert rig.propose(bytes(MAX_PACKED_BYTES)).outcome is None


@scripted()
async def test_queue_of_appends_is_bounded_and_has_room_again_once_they_are_logged(rig, monkeypatch):
    monkeypatch.setattr(proposals, "MAX_WAITING_BYTES", 3 * (SIZE + 256))
    monkeypatch.setattr(METRICS, "full_partition_refusals", 0)
    for producers in (range(4), range(4, 8)):
        if not rig.replica.leading:
            await rig.elect(established=False)
        answers = [rig.propose(batch(producer)) for producer in producers]
        assert [answer.outcome for answer in answers] == [None, None, None, Code.UNAVAILABLE]
        await rig.accept(B)
    assert METRICS.full_partition_refusals == 2


@scripted()
async def test_part_may_refuse_a_clients_append_but_not_the_brokers_own(rig):
    await rig.elect()
    rig.replica.hooks.refuse_proposal += [lambda _: None, lambda _: Failure(Code.UNAVAILABLE, "no room")]
    assert (await rig.commit(batch())).outcome == Code.UNAVAILABLE
    assert (await rig.commit(seal_batch(), internal=True)).outcome == Done()
    assert counts(rig) == [1]


@pytest.mark.parametrize(("quantum_bytes", "value_bytes"), [(3000, 1), (12_000, 5000)], ids=["many", "large"])
@scripted()
async def test_appends_beyond_the_fair_share_wait_for_the_next_turn(rig, monkeypatch, quantum_bytes, value_bytes):
    monkeypatch.setattr(fair_queue, "QUANTUM_BYTES", quantum_bytes)
    answers = await waiting_for_a_new_leader(rig, [batch(n, value=bytes(value_bytes)) for n in range(5)])
    assert counts(rig) == [2, 2, 1]
    await rig.accept(B)
    assert [answer.outcome for answer in answers] == [0, 1, 2, 3, 4]


@scripted(max_append_bytes=1000)
async def test_records_that_pass_are_logged_with_the_verdict_on_their_batch(rig):
    def skip_empty(records):
        return ValidationResult.OK if all(it.value for it in records.records()) else ValidationResult.SKIP

    rig.replica.machine.validator = skip_empty
    envelope, body = pack_batch(Columns((), [Random(0).randbytes(1000), *[b""] * 99], [0]))
    envelope.producer_id, envelope.first_position = 1, SEPARABLE
    answers = await waiting_for_a_new_leader(rig, [envelope.wrap(body), batch(2)])
    assert (counts(rig), [answer.outcome for answer in answers]) == ([2, 1], [None, None])
    await rig.accept(B)
    assert (answers[1].outcome, rig.replica.machine.end_position) == (1, 2)


@scripted()
async def test_committed_bytes_and_elections_are_counted(rig):
    elections = METRICS.elections_won
    await rig.elect()
    await rig.commit(batch(1))
    await rig.append(batch(2))
    assert rig.replica.commit_meter.committed_bytes == entry_bytes(rig.entries()[0])
    assert METRICS.elections_won == elections + 1


@scripted()
async def test_entry_that_moves_an_empty_log_forward_holds_no_position(rig):
    await rig.elect()
    note = RestoreNote("backup", Begin(start=40))
    data = Envelope().wrap_note(Kind.RESTORE, encode_versioned(note))
    rig.replica.propose(RestoreProposal(data, Answer(rig.replica), origin=note.origin, note=note))
    await rig.settle()
    assert [(it.lowest_position, it.highest_position) for it in rig.entries()] == [(40, 39)]


@scripted()
async def test_batch_that_is_refused_unread_is_charged_by_its_size(rig, monkeypatch):
    monkeypatch.setattr(fair_queue, "QUANTUM_BYTES", 10_000)
    await waiting_for_a_new_leader(rig, [batch(1), bytes(10_000), batch(2)])
    assert counts(rig) == [1, 1]


@scripted()
async def test_replica_with_appends_takes_its_place_in_the_fair_queue_ahead_of_a_busier_one(rig):
    await rig.elect()
    logged_before, queue = [], rig.host.fair_queue
    busier = fair_queue.QueueSlot(lambda: logged_before.append(len(rig.entries())))
    queue.spend(busier, 10 * fair_queue.QUANTUM_BYTES)
    queue.enqueue(busier)
    await rig.append(batch())
    assert logged_before == [1]


@scripted()
async def test_wait_for_the_fair_queue_is_no_stall(rig, monkeypatch):
    await rig.elect()
    monkeypatch.setattr(fair_queue, "QUANTUM_BYTES", 0)
    answer = await rig.append(batch())
    await trio.sleep(6)
    assert answer.outcome is None
