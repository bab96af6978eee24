"""Our answers are those that Apache Kafka gave when `differential.py` last ran, but where the manual says otherwise."""

import json
from pathlib import Path

from quorumlog.tools.local_cluster import ProcessCluster
from tests.processes.support import check_logs

from .differential import SAVED
from .probes import DIFFERENCES, answers


def test_answers_are_kafkas_or_documented():
    with ProcessCluster(1, kafka=True) as cluster:
        ours = answers(cluster.kafka_address)
        check_logs(cluster)
    theirs = json.loads(SAVED.read_text())
    assert ours == theirs | {name: answer for name, (answer, _) in DIFFERENCES.items()}
    manual = " ".join((Path(__file__).parents[2] / "docs" / "kafka.md").read_text().split())
    assert [
        name for name, (answer, words) in DIFFERENCES.items() if answer == theirs[name] or words not in manual
    ] == []
