"""What the programs were told and what they did, and the rules that this must satisfy. It knows only values."""

from collections import Counter, defaultdict

from tests.simulation.checks.violation import Violation

INPUTS, COPIES, INVOICES = TOPICS = "inputs", "copies", "invoices"


def invoices_for(value):
    return [value + b" net", value + b" tax"]


class Evidence:
    """Every value is unique. An operator may destroy records on purpose, and then calls `excuse` for exactly those."""

    def __init__(self):
        self.due = defaultdict(set)  # by topic: what was acknowledged or read, and so must still be there
        self.excused = defaultdict(set)
        self.indexed = set()  # the database of the program that keeps a checkpoint
        self.invoices_may_repeat = False  # after a reset or a restore, as the manual says
        self._gone_for_good = defaultdict(set)
        self._copied = set()
        self._newest_row = {}  # by key

    def note_copied(self, record):
        """A key's rows must come for the first time in the order in which they were relayed."""
        if record.value.startswith(b"row ") and record.value not in self._copied:
            self._copied.add(record.value)
            row, newest = int(record.value.split()[1]), self._newest_row.get(record.key, -1)
            if row < newest:
                raise Violation("order of a key", f"row {row} of {record.key} was handled after row {newest}")
            self._newest_row[record.key] = row

    def audit(self, stored, due):
        """`stored` has each topic's values, and `due` is a copy of `self.due` from before they were read."""
        for topic, values in stored.items():
            if lost := due[topic] - self.excused[topic] - set(values):
                raise Violation("nothing is lost", f"{topic} lacks {_some(lost)}")
            doubled = {value for value, count in Counter(values).items() if count > 1}
            if topic == INVOICES:  # a row that was destroyed before its relay had the answer is a new input when resent
                doubled -= {it for value in self.excused[INPUTS] for it in invoices_for(value)}
            if doubled and (topic == INPUTS or (topic == INVOICES and not self.invoices_may_repeat)):
                raise Violation("nothing is doubled", f"{topic} has {_some(doubled)} more than once")
            self.due[topic].update(values)
        if skipped := {value for value in stored[INPUTS] if value.startswith(b"debug")}:
            raise Violation("the validator's verdict holds", f"{INPUTS} has {_some(skipped)}")

    def excuse(self, before, after, *, outputs_come_again=False):
        """A restore takes the groups back too, so an input that it keeps must get its outputs again."""
        for topic, values in before.items():
            gone = set(values) - set(after[topic])
            self.excused[topic] |= gone
            if not outputs_come_again:
                self._gone_for_good[topic] |= gone

    def missing_outputs(self, stored):
        """A description of those that the stored inputs should have, or None."""
        inputs = set(stored[INPUTS])
        missing = {
            "copy": inputs - set(stored[COPIES]) - self._gone_for_good[COPIES],
            "invoice": {it for value in inputs for it in invoices_for(value)}
            - set(stored[INVOICES])
            - self._gone_for_good[INVOICES],
            "index entry": inputs - self.indexed,
        }
        return "; ".join(f"no {output} for {_some(values)}" for output, values in missing.items() if values) or None


def _some(values):
    return f"{len(values)} values, such as {min(values)[:30]!r}"
