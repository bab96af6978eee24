"""The state that a topic's partition replicates. The records themselves stay in the log, which is the data."""

from msgspec import Struct
from msgspec.msgpack import Decoder

from ...protocol.batch import Envelope, Kind, body_of, options_of
from ...protocol.errors import Rejected
from ...protocol.restoring import Begin, Finish, Sources
from ..state_machine import decode_versioned, encode_versioned
from .producers import Producers, SavedProducers


class Trim(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """The log starts at this entry, which opens a segment, and so at this position."""

    index: int = 0
    position: int = 0


class RestoreNote(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    origin: str
    step: Begin | Sources | Finish


class _Saved(Struct, array_like=True, forbid_unknown_fields=True):
    end_position: int
    start: Trim
    sealed: bool
    producers: SavedProducers
    sources: dict[str, int] = {}
    origin: str = ""
    restoring: bool = False


_SAVED = Decoder(_Saved)
_TRIM = Decoder(Trim)
_RESTORE_NOTE = Decoder(RestoreNote)
_OUTCOMES = {Kind.SKIPPED, Kind.REJECTED, Kind.UNMERGED, Kind.CONFLICT, Kind.DUPLICATE}


class RecordState:
    def __init__(self, state: bytes = b"") -> None:
        saved = _Saved(0, Trim(), False, SavedProducers())
        if state:
            saved = decode_versioned(state, _SAVED, "a partition's snapshot")
        self.end_position = saved.end_position
        self.start = saved.start
        self.sealed = saved.sealed
        self.producers = Producers(saved.producers)
        self.sources = saved.sources  # the last sequence that each has written
        self.origin = saved.origin  # of the backup that it was restored from, if any
        self.restoring = saved.restoring

    def encode(self) -> bytes:
        log = self.end_position, self.start, self.sealed
        return encode_versioned(_Saved(*log, self.producers.save(), self.sources, self.origin, self.restoring))

    def take(self, envelope: Envelope, batch: bytes) -> None:
        """Advance by one logged batch."""
        assert envelope.first_position == self.end_position, "positions are not dense"
        if envelope.kind == Kind.RECORDS:
            self.end_position += envelope.count
            if not self.restoring:  # those producers were another cluster's
                self.producers.remember(envelope, "")
            if envelope.options_bytes and (options := options_of(envelope, batch)).source is not None:
                self.sources[options.source] = options.sequence
        elif envelope.kind == Kind.TRIM:
            trim = decode_versioned(body_of(batch), _TRIM, "a trim")
            if trim.index > self.start.index:
                # A segment from before a restore's first step ends at position 0.
                self.start = Trim(trim.index, max(trim.position, self.start.position))
        elif envelope.kind == Kind.SEAL:
            self.sealed = True
        elif envelope.kind == Kind.RESTORE:
            self._take_step(decode_versioned(body_of(batch), _RESTORE_NOTE, "a step of a restore"))
        elif envelope.kind in _OUTCOMES:
            self.producers.remember(envelope, str(body_of(batch), "utf-8"))
        else:
            raise Rejected(f"the batch is of kind {envelope.kind}")

    def _take_step(self, note: RestoreNote) -> None:
        self.origin, self.restoring = note.origin, not isinstance(note.step, Finish)
        if isinstance(note.step, Begin):
            self.start, self.end_position = Trim(self.start.index, note.step.start), note.step.start
        elif isinstance(note.step, Sources):
            for source, sequence in note.step.sequences.items():
                self.sources[source] = max(sequence, self.sources.get(source, 0))


def trim_batch(trim: Trim) -> bytes:
    return Envelope().wrap_note(Kind.TRIM, encode_versioned(trim))


def seal_batch() -> bytes:
    return Envelope().wrap_note(Kind.SEAL)
