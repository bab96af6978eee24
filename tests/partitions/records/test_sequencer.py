"""How a leader decides on a batch: its conditions, a verdict for each record, Kafka's numbering, and the work."""

import pytest
from msgspec.structs import replace

from quorumlog import ValidationResult
from quorumlog.partitions.raft.entries import ApplicationEntry
from quorumlog.partitions.records import machine, producers
from quorumlog.partitions.records.machine import RecordMachine
from quorumlog.partitions.records.restoring import proposals_for
from quorumlog.partitions.records.state import Trim, seal_batch, trim_batch
from quorumlog.partitions.records.versions import IndexedProposal
from quorumlog.partitions.replica.state_machine import Proposal
from quorumlog.protocol.batch import (
    FOLLOWS_FLAG,
    MERGED_FLAG,
    NO_OPTIONS,
    NO_PRODUCER,
    SEPARABLE,
    SEQUENCE_MODULUS,
    Envelope,
    Kind,
    Options,
    Sifted,
    envelope_for,
    pack_batch,
)
from quorumlog.protocol.columns import Columns
from quorumlog.protocol.limits import MAX_BATCH_BYTES, PRODUCER_MEMORY_MS
from quorumlog.protocol.replies import Appended, Code, Done, Failure
from quorumlog.protocol.requests import Restore
from quorumlog.protocol.restoring import Begin
from tests.protocol import kafka_batches

WRITTEN = Kind.RECORDS


def native(*values, key=None, options=NO_OPTIONS, **fields):
    values = values or [b"v"]
    envelope, body = pack_batch(Columns([key] * len(values) if key else (), values, [50]), options)
    return replace(envelope, **{"producer_id": NO_PRODUCER, **fields}).wrap(body)


def separable(*values, **fields):
    return native(*values, **{"first_position": SEPARABLE, "producer_id": 7, **fields})


def kafka(sequence, *values, producer=7, epoch=0, flags=0):
    data = kafka_batches.batch(*values or [b"v"], producer=(producer, epoch, sequence))
    return replace(envelope_for(data), flags=flags).wrap(data)


def by_value(batch):
    values = {record.value for record in batch.records()}
    if b"bad" in values:
        return ValidationResult.error("no")
    return ValidationResult.SKIP if b"skip" in values else ValidationResult.OK


class Leader:
    """Nothing commits. `last` is the latest admission."""

    def __init__(self, validator=by_value, **options):
        self.sequencer = RecordMachine("t", 0, validator, **options).sequencer()

    def admit(self, proposal, now_ms=1000):
        self.last = self.sequencer.admit(proposal, now_ms)
        return self.last

    def send(self, data, kind=Proposal, now_ms=1000, **options):
        """The code of the failure, or else the kind of the outcome."""
        reply = self.admit(kind(data, None, **options), now_ms).reply
        return reply.code if isinstance(reply, Failure) else getattr(reply, "kind", reply)


def test_entry_that_stands_in_for_lost_records_moves_the_end_forward_only():
    replica = RecordMachine("t", 0, None)
    for highest_position in (9, 4):
        replica.apply(ApplicationEntry(2, 1, 0, highest_position, 0, 0, False, []))
        assert replica.end_position == 10


def test_expected_position_counts_what_has_yet_to_commit():
    leader = Leader()
    assert [leader.send(native(options=Options(expected_position=0))) for _ in range(2)] == [WRITTEN, Kind.CONFLICT]
    assert leader.last.reply == Appended(Kind.CONFLICT, 1, "1")


def test_source_writes_each_sequence_once_and_sources_are_bounded(monkeypatch):
    monkeypatch.setattr(machine, "MAX_SOURCES", 2)
    leader, sent = Leader(), [("a", 0), ("a", 0), ("b", 5), ("b", 4), ("a", 1), ("c", 0)]
    outcomes = [leader.send(native(options=Options(source=name, sequence=sequence))) for name, sequence in sent]
    assert outcomes == [WRITTEN, Kind.DUPLICATE, WRITTEN, Kind.DUPLICATE, WRITTEN, Kind.REJECTED]
    assert "source forget" in leader.last.reply.reason
    assert leader.send(native(options=Options(expected_position=3))) == WRITTEN


def at_version(version):
    return native(key=b"k", options=Options(key=b"k", expected_version=version))


def test_expected_version_counts_the_index_and_what_was_admitted_beyond_it():
    leader = Leader(index_keys=True)
    assert leader.send(native(key=b"k")) == WRITTEN
    assert [leader.send(at_version(version), IndexedProposal) for version in (0, 1)] == [Kind.CONFLICT, WRITTEN]
    assert leader.send(at_version(2), IndexedProposal, indexed_position=1, indexed_version=1) == WRITTEN
    assert leader.send(at_version(3), IndexedProposal) == Code.UNAVAILABLE


@pytest.mark.parametrize(("index_keys", "kind"), [(False, IndexedProposal), (True, Proposal)])
def test_expected_version_is_rejected_without_an_index(index_keys, kind):
    assert Leader(index_keys=index_keys).send(at_version(0), kind) == Kind.REJECTED


@pytest.mark.parametrize("index_keys", [False, True])
def test_key_on_the_wrong_partition_is_rejected_only_where_keys_are_indexed(index_keys):
    leader = Leader(index_keys=index_keys, partitions=64)
    assert leader.send(native(key=b"k")) == (Kind.REJECTED if index_keys else WRITTEN)
    leader.send(separable(b"a", b"skip", key=b"k"))
    assert leader.sequencer.end_position == (0 if index_keys else 2)


def test_partition_that_is_being_restored_takes_only_the_brokers_own_batches_until_it_is_sealed():
    leader, [begin] = Leader(), proposals_for(Restore(None, "backup", Begin(start=0)), None)
    assert leader.admit(begin).reply == Done()
    assert leader.send(native()) == Code.UNAVAILABLE
    assert leader.send(seal_batch(), internal=True) == Done()
    assert leader.admit(begin).reply.code == Code.TOPIC_NOT_FOUND


def test_brokers_own_batch_is_no_producers():
    leader = Leader()
    leader.send(native(producer_id=0, epoch=1))
    assert leader.send(trim_batch(Trim(5, 1)), internal=True) == Done()


@pytest.mark.parametrize(
    ("values", "sifted", "next_batch"),
    [
        ([b"a", b"skip", b"b"], Sifted(2, 1), WRITTEN),
        ([b"a", b"skip", b"bad", b"b"], Sifted(1, 1, "no"), Code.SEQUENCE_GAP),
        ([b"bad", b"a"], Sifted(0, 0, "no"), Code.SEQUENCE_GAP),
        ([b"skip", b"skip"], None, WRITTEN),
    ],
)
def test_each_record_of_a_separable_batch_gets_its_own_verdict(values, sifted, next_batch):
    leader, written = Leader(), sifted.written if sifted else 0
    leader.send(native())
    assert leader.send(separable(*values)) == Kind.SKIPPED
    assert leader.last.reply == Appended(Kind.SKIPPED, 1 + written, sifted.encode() if sifted else "")
    records = leader.last.records and Envelope.of(leader.last.records)
    described = records and (records.first_position, records.count, records.producer_id, leader.last.newest_record_ms)
    assert described == ((1, written, NO_PRODUCER, 50) if written else None)
    assert leader.send(separable(sequence=len(values))) == next_batch


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"first_position": 0}, Kind.REJECTED),
        ({"options": Options()}, Kind.REJECTED),
        ({"flags": MERGED_FLAG}, Kind.UNMERGED),
    ],
)
def test_batch_that_is_not_separable_or_has_options_or_is_merged_is_not_sifted(fields, kind):
    assert Leader().send(separable(b"a", b"bad", **fields)) == kind


@pytest.mark.parametrize(("first_position", "kind"), [(SEPARABLE, Kind.SKIPPED), (0, Kind.REJECTED)])
def test_damaged_batch_stops_its_producer_if_it_is_separable(first_position, kind):
    assert Leader().send(separable(first_position=first_position, checksum=0)) == kind


def test_batch_whose_parts_all_pass_is_written_whole():
    leader = Leader(lambda batch: ValidationResult.SKIP if len(list(batch.records())) == 2 else ValidationResult.OK)
    assert leader.send(separable(b"a", b"b")) == WRITTEN


def test_long_sifting_goes_on_where_it_paused_and_is_charged_for_each_part():
    leader, proposal = Leader(), Proposal(separable(b"a", *[b"skip"] * 20), None)
    assert leader.admit(proposal).undecided and leader.last.work_bytes > 21 * 64
    assert leader.admit(proposal, now_ms=2000).reply == Appended(Kind.SKIPPED, 1, Sifted(1, 20).encode())
    assert Envelope.of(leader.last.batch).append_ms == 2000 and leader.last.work_bytes > 64


def test_sifting_that_was_given_up_does_not_decide_the_next_batch():
    leader = Leader()
    assert leader.admit(Proposal(separable(*[b"skip"] * 20), None)).undecided
    assert leader.send(native()) == WRITTEN


def test_work_is_the_bytes_and_the_items_up_to_a_limit():
    leader, data = Leader(), native(b"a", b"b")
    leader.send(data)
    assert leader.last.work_bytes == Envelope.of(data).uncompressed_bytes + 2 * 64
    leader.send(native(uncompressed_bytes=10 * MAX_BATCH_BYTES))
    assert leader.last.work_bytes == MAX_BATCH_BYTES + 64
    data = kafka_batches.raw_batch(kafka_batches.record(0, b"", headers=[(b"", None)] * 3), 1)
    leader.send(envelope_for(data).wrap(data))
    assert leader.last.work_bytes == Envelope.of(leader.last.batch).uncompressed_bytes + 4 * 64


def test_batch_may_hold_the_most_records_that_are_allowed(monkeypatch):
    monkeypatch.setattr(machine, "MAX_BATCH_RECORDS", 2)
    assert Leader().send(native(b"a", b"b")) == WRITTEN


def test_damaged_kafka_batch_is_charged_as_the_largest_and_logged_only_if_it_is_numbered():
    for producer, logged in [(NO_PRODUCER, False), (7, True)]:
        leader = Leader()
        assert leader.send(kafka(0, producer=producer)[:-1] + b"?") == Code.REJECTED
        assert (leader.last.work_bytes, leader.last.batch is not None) == (MAX_BATCH_BYTES, logged)


@pytest.mark.parametrize(
    ("values", "message"), [([b"bad"], "no"), ([b"a", b"bad"], "the batch's record 1 (counting from 0): no")]
)
def test_kafka_batch_is_rejected_whole_over_one_record(values, message):
    leader = Leader()
    leader.send(kafka(0, *values))
    assert (leader.last.reply, leader.sequencer.end_position) == (Failure(Code.REJECTED, message), 0)


def test_kafka_batch_loses_only_the_records_that_are_skipped():
    leader = Leader()
    assert (leader.send(kafka(0, b"a", b"skip")), leader.sequencer.end_position) == (Kind.SKIPPED, 1)


def test_rejection_of_a_kafka_batch_is_logged_once_for_each_numbering():
    leader, logged = Leader(), []
    for data in [kafka(0, b"bad"), kafka(0, b"bad"), kafka(0, b"bad", b"a"), kafka(0, b"bad", b"a", epoch=1)]:
        leader.send(data)
        logged.append(leader.last.batch is not None)
    assert logged == [True, False, True, True]


@pytest.mark.parametrize("producer", ["unknown", "skips its rejected batch"])
def test_kafka_batch_with_no_known_predecessor_is_written_when_it_comes_again(producer):
    leader = Leader()
    if producer != "unknown":
        leader.send(kafka(0, b"bad"))
        assert leader.send(kafka(2)) == Code.SEQUENCE_GAP
    assert leader.send(kafka(1, flags=FOLLOWS_FLAG)) == Code.SEQUENCE_GAP
    assert [leader.send(kafka(1)) for _ in range(2)] == [Code.UNAVAILABLE, WRITTEN]


def test_request_to_send_again_lapses_when_the_rejected_batchs_place_is_used():
    leader = Leader()
    sent = [kafka(0, b"bad"), kafka(1), kafka(0, b"bad"), kafka(1)]
    assert [leader.send(data) for data in sent] == [Code.REJECTED, Code.UNAVAILABLE] * 2


def test_request_to_send_again_outlasts_the_batches_that_were_on_their_way():
    leader, sent = Leader(), [kafka(2), kafka(0), kafka(1, b"bad"), kafka(2)]
    assert [leader.send(data) for data in sent] == [Code.UNAVAILABLE, WRITTEN, Code.REJECTED, WRITTEN]


def test_only_so_many_producers_are_remembered_as_asked_to_send_again(monkeypatch):
    monkeypatch.setattr(producers, "_MAX_ASKED_TO_RESEND", 2)
    leader = Leader()
    outcomes = [leader.send(kafka(1, producer=producer)) for producer in (1, 2, 3, 2, 1)]
    assert outcomes == [*[Code.UNAVAILABLE] * 3, WRITTEN, Code.UNAVAILABLE]


def test_kafka_producer_of_an_old_epoch_is_told_so_in_kafkas_way():
    leader = Leader()
    assert [leader.send(kafka(0, epoch=epoch)) for epoch in (1, 0)] == [WRITTEN, Code.OLD_EPOCH]


def test_batch_of_an_earlier_epoch_does_not_pass_for_a_repeat():
    leader = Leader()
    for epoch, sequence in [(0, 0), (0, 1), (0, 2), (1, 0)]:
        leader.send(native(producer_id=7, epoch=epoch, sequence=sequence))
    assert leader.send(native(producer_id=7, epoch=1, sequence=2)) == Code.SEQUENCE_GAP


def test_batch_with_no_producer_is_never_a_repeat_and_is_not_remembered():
    replica = RecordMachine("t", 0, None)
    leader = Leader()
    for _ in range(2):
        assert leader.send(native(), age_ms=PRODUCER_MEMORY_MS) == WRITTEN
        replica.apply(ApplicationEntry(2, 1, 0, 0, 0, 0, False, [leader.last.batch]))
    assert replica.state.producers.save().producers == []


def test_limits_of_age_and_of_sequence_lie_exactly_halfway():
    leader = Leader()
    assert leader.send(native(producer_id=7), age_ms=PRODUCER_MEMORY_MS // 2) == WRITTEN
    assert leader.send(native(producer_id=7, sequence=1 + SEQUENCE_MODULUS // 2)) == Code.SEQUENCE_GAP


def test_silent_producers_expire_oldest_first_by_a_clock_that_never_goes_back():
    leader = Leader()
    leader.send(native(producer_id=7), now_ms=10 * PRODUCER_MEMORY_MS)
    for now_ms in range(0, PRODUCER_MEMORY_MS + 30_001, 30_000):
        assert leader.send(native(producer_id=8, sequence=now_ms // 30_000), now_ms=now_ms) == WRITTEN
    assert leader.send(native(producer_id=7), age_ms=PRODUCER_MEMORY_MS) == Code.FORGOTTEN
    assert leader.send(native(producer_id=8, sequence=now_ms // 30_000 - 1), now_ms=now_ms) == WRITTEN
