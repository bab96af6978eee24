"""Puts a history to Porcupine, through the Go program in `linearizable/`. Each partition or key is a log of its own."""

import subprocess
from collections import defaultdict
from pathlib import Path

from msgspec import json

from .history import Kind, Outcome, Place

_NEVER_NS = 2**62


def build(program):
    subprocess.run(["go", "build", "-o", program, "."], cwd=Path(__file__).with_name("linearizable"), check=True)


def faults_in(history, contents, program, timeout_s=60):
    logs = _logs(history, contents)
    command = [program, f"-timeout={timeout_s:f}s"]
    done = subprocess.run(
        command, input=b"\n".join(map(json.encode, logs.values())), stdout=subprocess.PIPE, check=True
    )
    for place, verdict in zip(logs, map(json.decode, done.stdout.splitlines()), strict=True):
        if verdict["result"] == "Illegal":
            yield f"not linearizable: no order of the calls on {place} gets past {verdict['reached']} records"
        elif verdict["result"] != "Ok":
            yield f"undecided: Porcupine did not finish {place} in {timeout_s} s"


def _logs(history, contents):
    lengths, before = defaultdict(int), {}
    for each in contents:
        for record in each.records:
            place = Place(each.place.topic, each.place.partition, record.key)
            before[record.value] = lengths[place]
            lengths[place] += 1
    trimmed = {each.place for each in contents if each.start}
    logs = defaultdict(list)
    for op in history:
        if op.place.whole not in trimmed:
            logs[op.place] += _steps(op, before)
    return logs


def _steps(op, before):
    """`before` has, for each value that was kept, how many records precede it in its log.

    It settles unknown outcomes, which would each double the search. Values are unique, so an append that is in the
    log took effect just there, at any time after its call, and one that is not there never did.
    """
    times = {"call_ns": op.call_ns, "return_ns": _NEVER_NS if op.outcome is Outcome.UNKNOWN else op.return_ns}
    append = {"kind": "append", "expected": op.expected, **times}
    match op.kind, op.outcome:
        case Kind.READ, Outcome.OK:
            return [{"kind": "read", "last": op.last, "values": op.values, **times}]
        case Kind.CONDITIONAL, Outcome.CONFLICT:
            return [{"kind": "conflict", "expected": op.expected, "length": op.actual, **times}]
        case Kind.APPEND | Kind.CONDITIONAL, Outcome.OK:
            # An ack has a position in the partition, and no version of a key: it says that the condition held.
            return [{**append, "length": op.expected if op.place.key else op.positions[0], "values": op.values}]
        case Kind.APPEND | Kind.CONDITIONAL, Outcome.UNKNOWN if op.values[0] in before:
            return [{**append, "length": before[op.values[0]], "values": op.values}]
        case Kind.PRODUCE, Outcome.OK | Outcome.UNKNOWN:
            return [{**append, "length": before[value], "values": [value]} for value in op.values if value in before]
    return []
