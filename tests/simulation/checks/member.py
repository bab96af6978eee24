"""Holds what one consumer is handed, and told of its commits, against its group's history."""

from .violation import Violation


class MemberWatch:
    """Make it before the consumer joins. `ledgers` are those of the topic, by partition number."""

    def __init__(self, history, group, ledgers, trace):
        self._history = history
        self._group = group
        self._ledgers = ledgers
        self._trace = trace
        # By number, as of the last record: the position that follows it, the generation, and the group's position.
        self._last = [(None, group.generation, group.position(ledger.partition)) for ledger in ledgers]
        self._uncommitted = {}  # by number: the last record

    def note_handed(self, record):
        """It follows the last one. Or else it opens an assignment, where the group stood at some time since."""
        ledger, group, position = self._ledgers[record.partition], self._group, record.position
        if self._history.check_record(record) is not ledger:
            raise Violation("reads give what has committed", f"{record} is not of {ledger.label}")
        following, generation, floor = self._last[record.partition]
        after_trim = position <= ledger.start_position
        goes_on = following is not None and (position == following or (following < position and after_trim))
        if not goes_on:
            details = f"a member got {position} of {ledger.label} for {following}, with the group at {floor} or later"
            if generation == group.generation:
                raise Violation("an assignment is in order", details)
            if position < floor or not (after_trim or position in group.saved[ledger.partition]):
                raise Violation("an assignment begins at the group's position", details)
        self._last[record.partition] = position + 1, group.generation, group.position(ledger.partition)
        self._uncommitted[record.partition] = record

    def note_handled(self, record):
        handled = self._group.handled[self._ledgers[record.partition].partition]
        if record.position in handled:
            self._trace.count("record handled again")
        handled.add(record.position)

    def check_committed(self, record=None):
        """After `commit(record)` has returned."""
        for each in [record] if record else self._uncommitted.values():
            ledger = self._ledgers[each.partition]
            if (position := self._group.position(ledger.partition)) <= each.position:
                details = f"the group is at {position} of {ledger.label}, after a commit of record {each.position}"
                raise Violation("an acknowledged commit survives", details)

    def note_lost(self):
        """A commit has said so, and later ones need not."""
        self._uncommitted.clear()
