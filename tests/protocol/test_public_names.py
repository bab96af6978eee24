"""What `import quorumlog` offers, and what it costs."""

import pickle
import subprocess
import sys
from inspect import ismodule, signature

import pytest

import quorumlog

NAMES = """
    Ack AsyncClient AsyncConsumer AsyncProducer AsyncReader Batch BrokerStatus Client ClusterStatus Consumer
    EntryValidator Event Forbidden
    Group GroupNotFound GroupPartition GroupStatus OutcomeUnknown PartitionLost PartitionStatus
    PositionConflict PositionOutOfRange PositionRange Producer QuorumlogError Reader Record Rejected Topic TopicExists
    TopicNotFound Unauthenticated Unavailable ValidationResult
"""


def public(holder):
    return {name: value for name, value in vars(holder).items() if not name.startswith("_") and not ismodule(value)}


def test_exactly_these_names_are_exported():
    assert sorted(quorumlog.__all__) == sorted(public(quorumlog)) == NAMES.split()


def test_import_loads_none_of_the_brokers_libraries():
    code = "import sys, quorumlog; print([m for m in ('trio', 'pydantic', 'sqlite_utils') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize("name", ["Client", "Consumer", "Producer"])
def test_async_and_blocking_classes_take_the_same_calls(name):
    blocking, twin = public(getattr(quorumlog, name)), public(getattr(quorumlog, f"Async{name}"))
    assert blocking.keys() ^ twin.keys() == {"close"}
    for method in filter(callable, twin.values()):
        assert signature(method).parameters == signature(blocking[method.__name__]).parameters


def test_every_error_has_the_one_base():
    errors = [each for each in public(quorumlog).values() if isinstance(each, type) and issubclass(each, Exception)]
    assert len(errors) == 12 and all(issubclass(error, quorumlog.QuorumlogError) for error in errors)


def test_error_with_fields_can_cross_processes():
    error = pickle.loads(pickle.dumps(quorumlog.PositionOutOfRange("gone", 3, 9)))
    assert (str(error), error.start, error.end) == ("gone", 3, 9)
