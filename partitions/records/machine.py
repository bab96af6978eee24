"""A topic's partition as a state machine, and how its leader decides on each batch."""

import logging

from ...protocol.batch import MERGED_FLAG, Envelope, Kind, body_of, check_batch
from ...protocol.errors import Rejected
from ...protocol.limits import MAX_BATCH_RECORDS
from ...protocol.replies import Appended, Code, Done, Failure
from ...protocol.validation import Batch, EntryValidator, ValidationResult, Verdict
from ..raft.entries import ApplicationEntry
from ..state_machine import Admission, Proposal
from .state import RecordState

MAX_REASON_CHARACTERS = 1000

logger = logging.getLogger(__name__)


class RecordMachine:
    def __init__(self, topic: str, partition: int, validator: EntryValidator | None) -> None:
        self.topic = topic
        self.partition = partition
        self.validator = validator
        self.state = RecordState()

    @property
    def first_kept_index(self) -> int:
        return self.state.start.index

    def apply(self, entry: ApplicationEntry) -> None:
        for batch in entry.batches:
            self.state.take(Envelope.of(batch), batch)

    def snapshot(self) -> bytes:
        return self.state.encode()

    def restore(self, state: bytes) -> None:
        self.state = RecordState(state)

    def sequencer(self) -> "RecordSequencer":
        return RecordSequencer(self)


class RecordSequencer:
    """Only the leader validates, and it logs the verdict, so replicas cannot disagree and a retry cannot change it."""

    def __init__(self, machine: RecordMachine) -> None:
        self._machine = machine
        self._state = RecordState(machine.snapshot())

    @property
    def end_position(self) -> int:
        return self._state.end_position

    def admit(self, proposal: Proposal, append_ms: int) -> Admission:
        state = self._state
        try:
            envelope = _numbered_envelope(proposal)
        except Rejected as error:
            return Admission(None, Failure(Code.REJECTED, str(error)))
        if not proposal.internal and (answer := state.producers.judge(envelope, proposal.age_ms, append_ms)):
            return Admission(None, answer)
        if state.sealed:
            return Admission(None, deleted(self._machine.topic))

        envelope.first_position, envelope.append_ms = state.end_position, append_ms
        batch = envelope.wrap(body_of(proposal.batch))
        if proposal.internal:
            state.take(envelope, batch)
            return Admission(batch, Done())
        kind, reason = self._validate(envelope, batch)
        if kind is Kind.RECORDS:
            state.take(envelope, batch)
            return Admission(batch, Appended(kind, envelope.first_position), envelope.newest_ms)
        reason_bytes = reason[:MAX_REASON_CHARACTERS].encode(errors="backslashreplace")
        note = envelope.wrap_note(kind, reason_bytes)
        state.take(Envelope.of(note), note)
        return Admission(note, Appended(kind, envelope.first_position, reason_bytes.decode()))

    def _validate(self, envelope: Envelope, batch: bytes) -> tuple[Kind, str]:
        machine = self._machine
        try:
            check_batch(envelope, batch)
        except Rejected as error:
            return Kind.REJECTED, str(error)
        if machine.validator is None:
            return Kind.RECORDS, ""
        if envelope.flags & MERGED_FLAG:
            return Kind.UNMERGED, ""
        try:
            result = machine.validator(Batch(machine.topic, machine.partition, batch))
        except (Exception, SystemExit) as error:
            logger.debug("the validator raised an exception", exc_info=True)
            return Kind.REJECTED, f"the validator raised {error!r}"
        match result:
            case ValidationResult(Verdict() as verdict, str() as reason):
                return _KINDS[verdict], reason
        return Kind.REJECTED, f"the validator returned {type(result).__name__}, and not a proper ValidationResult"


_KINDS = {Verdict.OK: Kind.RECORDS, Verdict.SKIP: Kind.SKIPPED, Verdict.ERROR: Kind.REJECTED}


def deleted(topic: str) -> Failure:
    return Failure(Code.TOPIC_NOT_FOUND, f"topic {topic} has been deleted")


def _numbered_envelope(proposal: Proposal) -> Envelope:
    """A batch whose place in its producer's sequence makes no sense cannot use that place up."""
    envelope = Envelope.of(proposal.batch)
    if not proposal.internal:
        if not 1 <= envelope.count <= MAX_BATCH_RECORDS:
            raise Rejected(f"a batch holds from 1 to {MAX_BATCH_RECORDS:,} records; this one has {envelope.count:,}")
        if envelope.epoch < 0 or envelope.sequence < 0:
            raise Rejected("the batch has a negative epoch or sequence")
    return envelope
