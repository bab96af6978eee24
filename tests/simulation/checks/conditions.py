"""Holds conditional and sourced appends to what the caller asked for, whatever the batch that was sent says."""

from .violation import Violation


class Attempt:
    """One call of `append_batch` with these options. Make it just before the call."""

    def __init__(self, history, ledger, values, options):
        self._history = history
        self._ledger = ledger
        self._values = values
        self._key = options.get("key") if "expected_version" in options else None
        self._expected = options.get("expected_version", options.get("expected_position"))
        self._source, self._sequence = options.get("source"), options.get("sequence")
        self._name = f"{values[0][:20]} with {options} on {ledger.label}"
        self._count_before = len(self._stream())
        self._was_written = self._is_written()
        history.on_commit[values[0]] = self._check_commit

    def check_conflict(self, error):
        self._history.note_refused(self._values, error)
        stream, actual, batches = self._stream(), error.actual, self._ledger.batch_starts
        if (
            self._expected in (None, actual)
            or not self._count_before <= actual <= len(stream)
            or (0 < actual < len(stream) and batches[stream[actual - 1]] == batches[stream[actual]])
        ):
            details = f"{self._name} was told {actual}, while it went from {self._count_before} to {len(stream)}"
            raise Violation("a conflict tells the truth", details)
        if self._was_written:
            raise Violation("a resend is a duplicate", f"{self._name} was told of a conflict")

    def check_duplicate(self, ack):
        self._history.note_refused(self._values, ack)
        if not self._is_written() or ack.count or ack.position is not None:
            raise Violation("a duplicate has been written", f"{self._name} was answered with {ack}")

    def _check_commit(self, position):
        """Also for a call that was cancelled, or never answered."""
        if self._expected is not None and (got := self._stream().index(position)) != self._expected:
            raise Violation("a condition holds where it commits", f"{self._name} got {got}")
        if self._is_written():
            details = f"{self._name} commits after sequence {self._ledger.sources[self._source]}"
            raise Violation("a source's sequence is written once", details)
        if self._source:
            self._ledger.sources[self._source] = self._sequence

    def _stream(self):
        """The positions that the condition counts."""
        return range(len(self._ledger.values)) if self._key is None else self._ledger.streams[self._key]

    def _is_written(self):
        return self._source is not None and self._sequence <= self._ledger.sources.get(self._source, -1)
