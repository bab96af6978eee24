"""Faults of 0.1.0, put back to show that the end-to-end test catches them: `python -m tests.end_to_end.planted`."""

import sys

from quorumlog.broker.admin.forced_recovery.epochs import Epochs
from quorumlog.client.groups.buffer import ConsumerBuffer
from quorumlog.client.groups.owned_partitions import OwnedPartitions
from quorumlog.client.reading import selection
from quorumlog.partitions.records.verdicts import Sifting
from quorumlog.partitions.replica.dates import Dates
from quorumlog.protocol.checkpoint import Checkpoint
from tests.simulation.planted import Bug, main

from . import runner

BUGS = {
    "skip-falls-on-the-whole-batch": Bug(
        Sifting._sift,
        "        elif length > 1:",
        "        elif kind is Kind.SKIPPED:\n            self.kept += [False] * length\n        elif length > 1:",
    ),
    "commit-ahead-of-the-producer": Bug(
        OwnedPartitions.maybe_commit,
        "self._deliveries.when_durable(partial(self._send, targets))",
        "self._send(targets)",
    ),
    "source-named-after-the-partition": Bug(
        ConsumerBuffer.source, 'return f"{stream}/', 'return stream or f"{stream}/'
    ),
    "one-source-for-two-outputs": Bug(ConsumerBuffer.source, "number('output', output)", "0"),
    "checkpoint-without-the-topics-id": Bug(
        selection.check_topic,
        "checkpoint.topic_id != topic.id",
        "False",
        also=Bug(Checkpoint.advance, "topic_id != self._topic_id", "False"),
    ),
    "forced-recovery-leaves-positions": Bug(Epochs.advance, "placement is None or", "True or"),
    "retention-by-the-leaders-clock": Bug(
        Dates.earliest_ms, "self._steady_ms() + _reached(replicas, offsets)", "self._clock.wall_ms()"
    ),
}

if __name__ == "__main__":
    sys.exit(main(bugs=BUGS, suite=runner))
