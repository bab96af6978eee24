"""Holds a history against what the partitions held in the end. Each check yields a line for each fault."""

from collections import Counter

from .history import Kind, Outcome


def faults_in(history, contents):
    kept = {each.place: _Kept(each) for each in contents}
    written = {value: op.place for op in history if op.writes for value in op.values}
    for each in contents:
        yield from _check_contents(each, written)
    for op in history:
        check = _check_write if op.writes else _check_read
        if op.outcome is Outcome.ERROR:
            yield f"unexpected error: {op}"
        elif fault := check(op, kept[op.place.whole]):
            yield f"{fault}: {op}"


class _Kept:
    def __init__(self, contents):
        self.start = contents.start
        self.positions = {record.value: record.position for record in contents.records}


def _check_contents(contents, written):
    place, records = contents.place, contents.records
    if [record.position for record in records] != list(range(contents.start, contents.start + len(records))):
        yield f"gap: the positions of {place} do not count up from {contents.start}"
    for value, count in Counter(record.value for record in records).items():
        if count > 1:
            yield f"doubled: {place} holds {value} {count} times"
    for record in records:
        meant = written.get(record.value)
        if meant is None or (meant.whole, meant.key) != (place, record.key):
            yield f"never written: {place} holds {record}"


def _check_write(op, kept):
    found = [kept.positions[value] for value in op.values if value in kept.positions]
    if op.outcome in (Outcome.REFUSED, Outcome.CONFLICT):
        return "refused, yet present" if found else None
    if found != sorted(found):
        return "reordered"
    if op.outcome is Outcome.OK:
        if op.kind is Kind.PRODUCE:
            return "lost" if len(found) < len(op.values) else None
        promised = [position for position in op.positions if position >= kept.start]
        if len(found) < len(promised):
            return "lost"
        return f"moved to {found}" if found != promised else None
    if op.kind is not Kind.PRODUCE and found and not (kept.start and found[0] == kept.start):
        return "torn batch" if found != list(range(found[0], found[0] + len(op.values))) else None
    return None


def _check_read(op, kept):
    if [kept.positions.get(value) for value in op.values] != op.positions:
        return "read what is not there"
    if not op.place.key and op.positions and op.positions != list(range(op.positions[0], op.positions[-1] + 1)):
        return "read with a gap, or out of order"
    return None
