import pytest

from quorumlog import ValidationResult
from quorumlog.partitions.raft.entries import ApplicationEntry
from quorumlog.partitions.records import producers
from quorumlog.partitions.records.machine import RecordMachine
from quorumlog.partitions.records.state import Trim, seal_batch, trim_batch
from quorumlog.partitions.replica.state_machine import Proposal, encode_versioned
from quorumlog.partitions.storage.errors import StorageError
from quorumlog.protocol.batch import MERGED_FLAG, SEQUENCE_MODULUS, Envelope, Kind, pack_batch
from quorumlog.protocol.columns import Columns
from quorumlog.protocol.limits import PRODUCER_MEMORY_MS, REMEMBERED_BATCHES
from quorumlog.protocol.replies import Appended, Code
from quorumlog.protocol.restoring import Begin

MINUTE_MS = 60_000


def batch(sequence, *values, **fields):
    envelope, body = pack_batch(Columns((), values or [b"v"], [0]))
    for name, value in {"producer_id": 7, "sequence": sequence, **fields}.items():
        setattr(envelope, name, value)
    return envelope.wrap(body)


class Leader:
    """Every admitted batch commits at once."""

    def __init__(self, validator=None):
        self.machine = RecordMachine("orders", 0, validator)
        self.sequencer = self.machine.sequencer()
        self.now_ms = 1_000_000
        self.logged = []

    def send(self, data, **options):
        admission = self.sequencer.admit(Proposal(data, None, **options), self.now_ms)
        if admission.batch is not None:
            self.logged.append(admission.batch)
            self.machine.apply(ApplicationEntry(0, 1, 0, 0, self.now_ms, 0, False, [admission.batch]))
        return admission.reply

    def fail_over(self, validator=None):
        """To a replica that has only the snapshot."""
        snapshot = self.machine.snapshot()
        self.machine = RecordMachine("orders", 0, validator)
        self.machine.restore(snapshot)
        self.sequencer = self.machine.sequencer()


def test_positions_are_dense_across_producers():
    leader = Leader()
    assert leader.send(batch(0, b"a", b"b")) == Appended(Kind.RECORDS, 0)
    assert leader.send(batch(0, producer_id=8)) == Appended(Kind.RECORDS, 2)
    assert leader.send(batch(2)) == Appended(Kind.RECORDS, 3)
    assert [Envelope.of(logged).first_position for logged in leader.logged] == [0, 2, 3]


def test_repeat_gets_its_first_position_from_a_later_leader():
    leader = Leader()
    first = [leader.send(batch(n)) for n in range(REMEMBERED_BATCHES)]
    leader.fail_over()
    assert [leader.send(batch(n)) for n in range(REMEMBERED_BATCHES)] == first
    assert len(leader.logged) == REMEMBERED_BATCHES


def test_repeat_is_recognised_before_the_first_has_committed():
    machine = RecordMachine("orders", 0, None)
    sequencer = machine.sequencer()
    first, again = (sequencer.admit(Proposal(batch(0), None), 0) for _ in range(2))
    assert (again.batch, again.reply) == (None, first.reply)
    assert machine.state.end_position == 0


def test_repeat_older_than_the_memory_is_not_written_again():
    leader = Leader()
    for sequence in range(REMEMBERED_BATCHES + 1):
        leader.send(batch(sequence))
    assert leader.send(batch(0)).code is Code.FORGOTTEN


@pytest.mark.parametrize("fields", [{"sequence": 2}, {"sequence": 1, "epoch": 1}, {"sequence": 1, "producer_id": 8}])
def test_gap_is_refused_and_uses_no_sequence(fields):
    leader = Leader()
    leader.send(batch(0))
    assert leader.send(batch(**fields)).code is Code.SEQUENCE_GAP
    assert leader.send(batch(1)) == Appended(Kind.RECORDS, 1)


def test_higher_epoch_shuts_out_stragglers():
    leader = Leader()
    leader.send(batch(0))
    assert leader.send(batch(0, epoch=1)) == Appended(Kind.RECORDS, 1)
    assert leader.send(batch(1)).code is Code.REJECTED


def test_sequence_wraps_around():
    leader = Leader()
    leader.machine.state.producers.remember(Envelope(producer_id=7, sequence=SEQUENCE_MODULUS - 2, count=1), "")
    leader.fail_over()
    assert leader.send(batch(SEQUENCE_MODULUS - 1, b"a", b"b")) == Appended(Kind.RECORDS, 0)
    assert leader.send(batch(1)) == Appended(Kind.RECORDS, 2)
    assert leader.send(batch(SEQUENCE_MODULUS - 1, b"a", b"b")) == Appended(Kind.RECORDS, 0)


def raises(_):
    raise KeyError("total")


@pytest.mark.parametrize(
    ("validator", "kind", "reason"),
    [
        (lambda _: ValidationResult.SKIP, Kind.SKIPPED, ""),
        (lambda _: ValidationResult.error("no total"), Kind.REJECTED, "no total"),
        (lambda _: ValidationResult.error("\udc80" + "x" * 5000), Kind.REJECTED, "\\udc80" + "x" * 999),
        (lambda _: True, Kind.REJECTED, "the validator returned bool, and not a proper ValidationResult"),
        (
            lambda _: ValidationResult("ok", None),
            Kind.REJECTED,
            "the validator returned ValidationResult, and not a proper ValidationResult",
        ),
        (raises, Kind.REJECTED, "the validator raised KeyError('total')"),
    ],
)
def test_verdict_uses_its_sequence_and_outlasts_the_validator(validator, kind, reason):
    leader = Leader(validator)
    assert leader.send(batch(0, b"secret")) == Appended(kind, 0, reason)
    assert b"secret" not in leader.logged[0]
    leader.fail_over(validator=None)
    assert leader.send(batch(0, b"secret")) == Appended(kind, 0, reason)
    assert leader.send(batch(1)) == Appended(Kind.RECORDS, 0)


def test_validator_sees_each_batch_once_at_its_positions():
    seen = []
    leader = Leader(lambda it: seen.extend((r.topic, r.position, r.value) for r in it.records()) or ValidationResult.OK)
    for data in (batch(0, b"a"), batch(0, b"a"), batch(1, b"b")):
        leader.send(data)
    assert seen == [("orders", 0, b"a"), ("orders", 1, b"b")]


def test_merged_calls_never_share_a_verdict():
    assert Leader(raises).send(batch(0, flags=MERGED_FLAG)).kind == Kind.UNMERGED
    assert Leader().send(batch(0, flags=MERGED_FLAG)).kind == Kind.RECORDS


@pytest.mark.parametrize(
    "data", [trim_batch(Trim(5, 0)), seal_batch(), batch(0, kind=Kind.SEAL), batch(0, kind=Kind.TRIM)]
)
def test_client_cannot_trim_or_seal(data):
    leader = Leader()
    leader.send(data)
    assert (leader.machine.state.sealed, leader.machine.first_kept_index) == (False, 0)


@pytest.mark.parametrize("data", [b"", b"\2" + batch(0)[1:], batch(0, count=0), batch(-1), batch(0, epoch=-1)])
def test_batch_with_no_place_in_a_sequence_is_refused_unlogged(data):
    leader = Leader()
    assert leader.send(data).code is Code.REJECTED
    assert leader.logged == []


def test_sealed_partition_still_recognises_a_repeat():
    leader = Leader()
    first = leader.send(batch(0))
    leader.send(seal_batch(), internal=True)
    leader.fail_over()
    assert leader.send(batch(0)) == first
    assert leader.send(batch(1)).code is Code.TOPIC_NOT_FOUND


def test_log_start_never_moves_back():
    leader = Leader()
    for trim in (Trim(9, 4), Trim(5, 2)):
        leader.send(trim_batch(trim), internal=True)
    leader.fail_over()
    assert leader.machine.state.start == Trim(9, 4)


def keep_busy(leader, duration_ms):
    for _ in range(duration_ms // 10_000):
        leader.now_ms += 10_000
        leader.send(batch(0, producer_id=leader.now_ms))


def test_silent_producer_is_forgotten_and_its_old_retry_is_not_written():
    leader = Leader()
    first = leader.send(batch(0))
    keep_busy(leader, PRODUCER_MEMORY_MS)
    assert leader.send(batch(0), age_ms=PRODUCER_MEMORY_MS) == first
    keep_busy(leader, MINUTE_MS)
    assert leader.send(batch(0), age_ms=PRODUCER_MEMORY_MS + MINUTE_MS).code is Code.FORGOTTEN


def test_leader_with_a_wrong_date_forgets_nobody():
    leader = Leader()
    first = leader.send(batch(0))
    leader.now_ms += 1000 * PRODUCER_MEMORY_MS
    leader.send(batch(0, producer_id=8))
    assert leader.send(batch(0)) == first


def test_full_table_refuses_new_producers_until_old_ones_expire(monkeypatch):
    monkeypatch.setattr(producers, "MAX_PRODUCERS", 40)
    leader = Leader()
    for producer_id in range(40):
        leader.send(batch(0, producer_id=producer_id))
    assert leader.send(batch(0, producer_id=40)).code is Code.UNAVAILABLE
    assert leader.send(batch(1, producer_id=0)).kind == Kind.RECORDS
    keep_busy(leader, PRODUCER_MEMORY_MS + MINUTE_MS)
    assert leader.send(batch(0, producer_id=40)).kind == Kind.RECORDS


def _with_unknown_option():
    envelope, body = pack_batch(Columns((), [b"v"], [0]))
    option = b"\x81\xa3new\x01"
    envelope.options_bytes = len(option)
    return envelope.wrap(option + body)


@pytest.mark.parametrize(
    "logged",
    [batch(0, version=2), Envelope().wrap_note(max(Kind) + 1), _with_unknown_option()],
    ids=["version", "kind", "option"],
)
def test_batch_that_a_newer_leader_logged_stops_only_its_replica_and_names_the_cure(logged):
    with pytest.raises(StorageError, match=r"entry 5 of orders/0.*upgrade"):
        RecordMachine("orders", 0, None).apply(ApplicationEntry(5, 1, 0, 0, 0, 0, False, [logged]))


def test_snapshot_of_a_newer_version_is_refused_by_name():
    machine = RecordMachine("orders", 0, None)
    with pytest.raises(StorageError, match=r"format version 2.*upgrade"):
        machine.restore(b"\2" + machine.snapshot()[1:])


@pytest.mark.parametrize(("kind", "fields"), [(Kind.TRIM, [4, 0]), (Kind.RESTORE, ["origin", Begin(0)])])
def test_note_with_a_new_field_or_version_is_refused(kind, fields):
    def apply(note):
        entry = ApplicationEntry(5, 1, 0, -1, 0, 0, False, [Envelope().wrap_note(kind, note)])
        RecordMachine("orders", 0, None).apply(entry)

    apply(encode_versioned(fields))
    for newer in encode_versioned([*fields, "new"]), b"\2" + encode_versioned(fields)[1:]:
        with pytest.raises(StorageError, match="upgrade"):
            apply(newer)
