"""The state that a topic's partition replicates. The records themselves stay in the log, which is the data."""

from msgspec import Struct
from msgspec.msgpack import Decoder

from quorumlog.partitions.replica.state_machine import decode_versioned, encode_versioned
from quorumlog.protocol.batch import Envelope, Kind, body_of, options_of
from quorumlog.protocol.epochs import Cut, Cuts, current_epoch
from quorumlog.protocol.errors import Rejected
from quorumlog.protocol.restoring import Begin, Finish, Sources

from .producers import Producers, SavedProducers


class Trim(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """The log starts at this entry, which opens a segment, and so at this position."""

    index: int = 0
    position: int = 0


class RestoreNote(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    origin: str
    step: Begin | Sources | Finish


class _SavedRecordState(Struct, array_like=True, forbid_unknown_fields=True):
    end_position: int
    start: Trim
    sealed: bool
    producers: SavedProducers
    sources: dict[str, int] = {}
    origin: str = ""
    restoring: bool = False


class _SavedRecordStateExtension(_SavedRecordState, array_like=True, forbid_unknown_fields=True):
    """Version 0.1.0 cannot read these fields, so they are written only once a newer feature has set one."""

    cuts: Cuts = ()
    cut_version: int = -1
    forgettings: int = 0


_SAVED = Decoder(_SavedRecordStateExtension)
_VERSION = Decoder(int)
_NAMES = Decoder(list[str])
_TRIM = Decoder(Trim)
_RESTORE_NOTE = Decoder(RestoreNote)
_OUTCOMES = {Kind.SKIPPED, Kind.REJECTED, Kind.UNMERGED, Kind.CONFLICT, Kind.DUPLICATE}


class RecordState:
    """Every replica reaches the same state from the same batches. `encode` gives it as a snapshot."""

    def __init__(self, state: bytes = b"") -> None:
        saved = _SavedRecordStateExtension(0, Trim(), False, SavedProducers())
        if state:
            saved = decode_versioned(state, _SAVED, "a partition's snapshot")
        self.end_position = saved.end_position
        self.start = saved.start
        self.sealed = saved.sealed
        self.producers = Producers(saved.producers)
        self.sources = saved.sources  # the last sequence that each has written
        self.origin = saved.origin  # of the backup that it was restored from, if any
        self.restoring = saved.restoring
        self.cuts = saved.cuts  # where forced recoveries have ended the log
        self.cut_version = saved.cut_version  # the placement's version at the latest cut
        self.forgettings = saved.forgettings  # how many times sources have been forgotten

    def encode(self) -> bytes:
        log = self.end_position, self.start, self.sealed
        fields = *log, self.producers.save(), self.sources, self.origin, self.restoring
        if self.cuts or self.forgettings:
            return encode_versioned(_SavedRecordStateExtension(*fields, self.cuts, self.cut_version, self.forgettings))
        return encode_versioned(_SavedRecordState(*fields))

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
        elif envelope.kind == Kind.CUT:
            if (version := decode_versioned(body_of(batch), _VERSION, "a cut")) > self.cut_version:
                epoch = max(envelope.append_ms, current_epoch(self.cuts) + 1)
                self.cuts, self.cut_version = (*self.cuts, Cut(epoch, self.end_position)), version
        elif envelope.kind == Kind.FORGET:
            self.forgettings += 1
            for source in decode_versioned(body_of(batch), _NAMES, "a list of sources"):
                self.sources.pop(source, None)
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


def cut_batch(version: int) -> bytes:
    return Envelope().wrap_note(Kind.CUT, encode_versioned(version))


def forget_batch(sources: list[str]) -> bytes:
    return Envelope().wrap_note(Kind.FORGET, encode_versioned(sources))
