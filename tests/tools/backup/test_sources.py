"""A backup has exactly the sources that the cluster remembers, and a restored topic is another incarnation."""

import pytest

from quorumlog import Source, StaleCheckpoint
from quorumlog.protocol.requests import Summarize
from quorumlog.protocol.restoring import MAX_STEP_SOURCES
from quorumlog.tools.backup.archive import writing
from quorumlog.tools.backup.remote import Remote
from quorumlog.tools.backup.take import Backup
from tests.processes.support import call

pytestmark = pytest.mark.thorough


def test_forgotten_source_stays_forgotten_and_a_checkpoint_is_stale(broker, log, tmp_path):
    log.create_topic("t")
    for name in ("kept", "forgotten"):
        log.append("t", name, source=name, sequence=9)
    log.forget_sources("t", "forgotten")
    checkpoint, [original, _] = log.checkpoint("t", at="latest"), log.read("t")
    call("backup", tmp_path / "backup", server=broker.address)
    log.delete_topic("t")
    call("restore", tmp_path / "backup", server=broker.address)
    assert log.sources("t") == [Source("kept", 0, 9)]
    assert next(log.read("t")).incarnation != original.incarnation
    with pytest.raises(StaleCheckpoint):
        log.read("t", start=checkpoint)


def test_source_that_is_forgotten_between_two_pages_hides_no_other(log, tmp_path):
    class Forgetting(Remote):
        def ask(self, request, expected):
            if isinstance(request, Summarize) and request.skip:
                log.forget_sources("t", names[0])
            return super().ask(request, expected)

    names = [f"s{n}" for n in range(MAX_STEP_SOURCES + 2)]
    log.create_topic("t")
    for name in names:
        log.append("t", b"v", source=name, sequence=1)
    with writing(tmp_path / "backup") as archive:
        [topic] = Backup(Forgetting(log), archive, lambda *_: None).take(prune=False).manifest.topics
    assert list(topic.partitions[0].sources) == names[1:]
