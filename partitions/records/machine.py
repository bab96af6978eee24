"""A topic's partition as a state machine, and how its leader decides on each batch."""

import logging

from ...protocol.batch import (
    KAFKA_FORMAT,
    MERGED_FLAG,
    NO_OPTIONS,
    Envelope,
    Kind,
    MissingExtra,
    body_of,
    check_batch,
    check_kafka_batch,
    read_keys,
)
from ...protocol.cluster import not_indexed
from ...protocol.errors import Rejected, Unavailable
from ...protocol.kafka_batch import BadTimestamp, TooLarge
from ...protocol.limits import MAX_BATCH_BYTES, MAX_BATCH_RECORDS, MAX_SOURCES
from ...protocol.replies import Appended, Code, Done, Failure
from ...protocol.validation import Batch, EntryValidator, ValidationResult, Verdict
from ..journal.errors import StorageError
from ..raft.entries import ApplicationEntry
from ..state_machine import Admission, Proposal
from .restoring import RestoreProposal, admit_restored, being_restored
from .state import RecordState
from .versions import IndexedProposal, Versions

MAX_REASON_CHARACTERS = 1000
_ITEM_WORK_BYTES = 64  # what a record or a header adds to the cost of a check

logger = logging.getLogger(__name__)


class RecordMachine:
    def __init__(self, topic: str, partition: int, validator: EntryValidator | None, index_keys: bool = False) -> None:
        self.topic = topic
        self.partition = partition
        self.validator = validator
        self.index_keys = index_keys
        self.state = RecordState()

    @property
    def first_kept_index(self) -> int:
        return self.state.start.index

    def apply(self, entry: ApplicationEntry) -> None:
        if not entry.batches:  # it may stand in for records that every replica has lost
            self.state.end_position = max(self.state.end_position, entry.highest_position + 1)
        try:
            for batch in entry.batches:
                self.state.take(Envelope.of(batch), batch)
        except Rejected as error:  # its leader understood it
            where = f"entry {entry.index} of {self.topic}/{self.partition}"
            raise StorageError(f"{where} is from a newer broker ({error}): upgrade Quorumlog") from None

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
        self._versions = Versions(self._state.end_position) if machine.index_keys else None

    @property
    def end_position(self) -> int:
        return self._state.end_position

    def admit(self, proposal: Proposal, append_ms: int) -> Admission:
        state = self._state
        if isinstance(proposal, RestoreProposal):
            if state.sealed:
                return Admission(None, deleted(self._machine.topic))
            return admit_restored(proposal, state, self._versions)
        if state.restoring and not proposal.internal:
            return Admission(None, being_restored(self._machine.topic, Code.UNAVAILABLE))
        try:
            envelope = _numbered_envelope(proposal)
        except Rejected as error:
            return Admission(None, Failure(Code.REJECTED, str(error)))
        if not proposal.internal and (answer := state.producers.judge(envelope, proposal.age_ms, append_ms)):
            return Admission(None, answer)
        if state.sealed:
            return Admission(None, deleted(self._machine.topic))

        envelope.first_position, envelope.append_ms = state.end_position, append_ms
        if self._versions and isinstance(proposal, IndexedProposal):
            self._versions.forget_before(proposal.indexed_position)
        if envelope.payload_format == KAFKA_FORMAT:
            return self._admit_kafka(envelope, proposal.batch)
        batch = envelope.wrap(body_of(proposal.batch))
        if proposal.internal:
            state.take(envelope, batch)
            return Admission(batch, Done())
        try:
            kind, reason = self._check(envelope, batch, proposal) or self._validate(envelope, batch)
        except Rejected as error:
            kind, reason = Kind.REJECTED, str(error)
        except Unavailable as error:
            return Admission(None, Failure(Code.UNAVAILABLE, str(error)), work_bytes=_work_bytes(envelope))
        admission = self._log(envelope, batch, kind, reason)
        admission.work_bytes = _work_bytes(envelope)
        return admission

    def _admit_kafka(self, envelope: Envelope, sent: bytes) -> Admission:
        """Kafka's producers use the sequence of a rejected batch again, so a rejection is not logged."""
        try:
            headers = check_kafka_batch(envelope, sent)
        except (Rejected, MissingExtra) as error:
            refusal = Failure(_KAFKA_CODES.get(type(error), Code.REJECTED), str(error))
            return Admission(None, refusal, work_bytes=MAX_BATCH_BYTES)
        batch = envelope.wrap(body_of(sent))
        kind, reason = self._validate(envelope, batch)
        if kind is Kind.REJECTED:
            admission = Admission(None, Failure(Code.REJECTED, _printable(reason).decode()))
        else:
            admission = self._log(envelope, batch, kind, reason)
        admission.work_bytes = _work_bytes(envelope, headers)
        return admission

    def _log(self, envelope: Envelope, batch: bytes, kind: Kind, reason: str) -> Admission:
        state = self._state
        if kind is Kind.RECORDS:
            state.take(envelope, batch)
            if self._versions:
                self._versions.add(read_keys(envelope, batch), state.end_position)
            return Admission(batch, Appended(kind, envelope.first_position), envelope.newest_ms)
        reason_bytes = _printable(reason)
        note = envelope.wrap_note(kind, reason_bytes)
        state.take(Envelope.of(note), note)
        return Admission(note, Appended(kind, envelope.first_position, reason_bytes.decode()))

    def _check(self, envelope: Envelope, batch: bytes, proposal: Proposal) -> tuple[Kind, str] | None:
        """The batch's own bytes and conditions. A source's resend is a duplicate even if its condition now fails."""
        options, state = check_batch(envelope, batch), self._state
        if options is NO_OPTIONS:
            return None
        if options.source is not None:
            if options.sequence <= state.sources.get(options.source, -1):
                return Kind.DUPLICATE, ""
            if options.source not in state.sources and len(state.sources) >= MAX_SOURCES:
                raise Rejected(f"the partition has {MAX_SOURCES:,} sources, which is the limit, and they never expire")
        if options.expected_position not in (None, state.end_position):
            return Kind.CONFLICT, str(state.end_position)
        if options.key is not None:
            if not self._versions or not isinstance(proposal, IndexedProposal):
                raise Rejected(not_indexed(self._machine.topic))
            if (version := self._versions.of(options.key, proposal)) != options.expected_version:
                return Kind.CONFLICT, str(version)
        return None

    def _validate(self, envelope: Envelope, batch: bytes) -> tuple[Kind, str]:
        machine = self._machine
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
_KAFKA_CODES: dict[type, Code] = {TooLarge: Code.TOO_LARGE, BadTimestamp: Code.BAD_TIMESTAMP}


def _work_bytes(envelope: Envelope, headers: int = 0) -> int:
    """A native batch's headers are decoded as two columns, and cost too little to count."""
    return min(envelope.uncompressed_bytes, MAX_BATCH_BYTES) + _ITEM_WORK_BYTES * (envelope.count + headers)


def _printable(reason: str) -> bytes:
    return reason[:MAX_REASON_CHARACTERS].encode(errors="backslashreplace")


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
