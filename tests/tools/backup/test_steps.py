"""How a partition's leader decides on the steps of a restore."""

import pytest

from quorumlog import ValidationResult
from quorumlog.partitions.records.machine import RecordMachine
from quorumlog.partitions.records.restoring import proposals_for
from quorumlog.partitions.records.state import RecordState, Trim, trim_batch
from quorumlog.partitions.replica.state_machine import Proposal
from quorumlog.protocol.batch import Envelope
from quorumlog.protocol.columns import Columns
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.replies import Code, Done
from quorumlog.protocol.requests import Restore
from quorumlog.protocol.restoring import Batches, Begin, Finish, Sources
from tests.protocol.support import batch_of


def pair(position):
    return batch_of(Columns((), [b"a", b"b"], [1, 2]), first_position=position)


class Leader:
    """`replica` takes what is logged, and goes through a snapshot each time."""

    def __init__(self, **machine):
        self.sequencer = RecordMachine("t", 0, **{"validator": None} | machine).sequencer()
        self.replica = RecordState()

    def admit(self, proposal):
        admission = self.sequencer.admit(proposal, 0)
        if admission.batch:
            self.replica.take(Envelope.of(admission.batch), admission.batch)
            self.replica = RecordState(self.replica.encode())
        proposal.respond(admission.reply)
        return admission.reply

    def step(self, step, origin="o"):
        replies = []
        for proposal in proposals_for(Restore(PartitionId("t", 0), origin, step), replies.append):
            self.admit(proposal)
        [reply] = replies
        return reply

    def append(self):
        return self.admit(Proposal(pair(0), lambda _: None))


def test_every_step_can_be_repeated_and_no_validator_moves_a_position():
    leader = Leader(validator=lambda batch: ValidationResult.SKIP)
    steps = [Begin(10), Batches([pair(10)]), Batches([pair(10), pair(12)]), Sources({"s": 4}), Sources({"s": 3})]
    for step in [*steps, *steps, Finish(14), *steps, Finish(14)]:
        assert leader.step(step) == Done()
    state = leader.replica
    assert (state.start.position, state.end_position, state.sources, state.restoring) == (10, 14, {"s": 4}, False)


@pytest.mark.parametrize(
    ("step", "origin", "code"),
    [
        (Batches([pair(14), pair(16)]), "o", Code.SEQUENCE_GAP),
        (Batches([pair(11)]), "o", Code.REJECTED),
        (Batches([pair(12)[:-1] + b"?", pair(14)]), "o", Code.REJECTED),
        (Batches([b"junk"]), "o", Code.REJECTED),
        (Batches([Envelope(first_position=12).wrap_note(5)]), "o", Code.REJECTED),
        (Finish(14), "o", Code.REJECTED),
        (Batches([pair(12)]), "another", Code.REJECTED),
        (Begin(10), "another", Code.REJECTED),
    ],
)
def test_wrong_step_changes_nothing(step, origin, code):
    leader = Leader()
    leader.step(Begin(10))
    leader.step(Batches([pair(10)]))
    before = leader.replica.encode()
    assert leader.step(step, origin).code is code
    assert leader.replica.encode() == before


def test_restored_and_appended_records_never_mix():
    written, restored = Leader(), Leader()
    written.append()
    assert written.step(Begin(2)).code is written.step(Batches([pair(2)])).code is Code.REJECTED
    restored.step(Begin(0))
    restored.step(Batches([pair(0)]))
    assert restored.append().code is Code.UNAVAILABLE
    restored.step(Finish(2))
    assert restored.append().position == 2  # though a restored batch had the same producer and sequence


def test_index_of_keys_cannot_begin_in_the_middle():
    assert Leader(index_keys=True).step(Begin(1)).code is Code.REJECTED


def test_trim_of_a_segment_from_before_the_restore_does_not_move_the_start_back():
    leader = Leader()
    leader.step(Begin(10))
    leader.admit(Proposal(trim_batch(Trim(20, 0)), lambda _: None, internal=True))
    assert leader.replica.start == Trim(20, 10)
