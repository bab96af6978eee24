"""`python -m tests.kafka.differential`: sends the probes to one Apache Kafka broker and to one of ours, and compares.

Kafka's answers are saved in `answers.json`, which is what `pytest` compares ours with.
"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

from quorumlog.tools.local_cluster import ProcessCluster

from .probes import DIFFERENCES, answers
from .programs import peers

SAVED = Path(__file__).with_name("answers.json")
ONE_BROKER = {"min.insync.replicas": 1, "offsets.topic.replication.factor": 1, "group.initial.rebalance.delay.ms": 0}


async def kafkas_answers():
    from benchmarks.systems import kafka_cluster

    with tempfile.TemporaryDirectory() as directory:
        async with kafka_cluster.start(Path(directory), peers().kafka_jars, (1,), ONE_BROKER) as kafka:
            return answers(kafka.servers)


def main():
    theirs = asyncio.run(kafkas_answers())
    lines = [f"{json.dumps(name)}: {json.dumps(answer)}" for name, answer in theirs.items()]
    SAVED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    with ProcessCluster(1, kafka=True) as cluster:
        ours = answers(cluster.kafka_address)
    different = [name for name in theirs if ours[name] != theirs[name]]
    for name in different:
        print(
            f"{'documented' if name in DIFFERENCES else 'UNEXPECTED'}: {name}: Kafka {theirs[name]}, ours {ours[name]}"
        )
    print(f"{len(theirs) - len(different)} of {len(theirs)} answers are the same")
    return 0 if set(different) == set(DIFFERENCES) else 1


if __name__ == "__main__":
    sys.exit(main())
