"""Holds what clients were told against what has committed. Every value that is appended must be unique."""

from .violation import Violation


class History:
    def __init__(self):
        self.places = {}  # by committed value: its ledger and position
        self.on_commit = {}  # by value: a check to call with its position
        self._refused = {}  # by value: the answer that said it was not written

    def note_record(self, value, ledger, position):
        if value in self.places:
            raise Violation("no record is doubled", f"{value[:20]} commits again, at {position} of {ledger.label}")
        self.places[value] = ledger, position
        self._check_not_both(value)
        if check := self.on_commit.pop(value, None):
            check(position)

    def note_refused(self, values, answer):
        """It holds for ever: a straggler that commits them later breaks it too."""
        for value in values:
            self._refused[value] = answer
            self._check_not_both(value)

    def check_ack(self, values, ack):
        """Returns the ledger that they are in."""
        ledger, _ = self.places.get(values[0], (None, None))
        if (
            ledger is None
            or (ack.partition, ack.count) != (ledger.partition.number, len(values))
            or ledger.values[ack.position : ack.position + ack.count] != values
        ):
            raise Violation("an acknowledged record has committed", f"{values[0][:20]} is not at {ack}")
        return ledger

    def check_record(self, record):
        """Returns the ledger that it is in."""
        ledger, position = self.places.get(record.value, (None, None))
        if ledger is None or (ledger.partition.number, position) != (record.partition, record.position):
            raise Violation("reads give what has committed", f"{record} is not in the log")
        return ledger

    def _check_not_both(self, value):
        if value in self.places and value in self._refused:
            raise Violation("not written means not written", f"{value[:20]} commits, despite {self._refused[value]!r}")
