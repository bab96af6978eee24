"""`python -m tests.kafka.failures java JARS | kafkajs NODE_MODULES`: the steps, for a client outside Python."""

import json
import os
import select
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from quorumlog.tools.local_cluster import ProcessCluster
from tests.processes.support import MAX_WAIT_S, check_logs, connect, saved_positions

from .outage import outages_of
from .steps import check_admin, check_records, prepare

HERE = Path(__file__).parent


class Program:
    """A client whose steps are taken by another process."""

    def __init__(self, process, lacks):
        self._process = process
        self.lacks = lacks

    def __getattr__(self, step):
        return partial(self._take, step)

    def _take(self, step):
        print(step, file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], MAX_WAIT_S)[0]:
            sys.exit(f"error: the step {step} hangs")
        outcome = json.loads(self._process.stdout.readline())
        print(step, outcome, flush=True)
        if "error" in outcome:
            raise RuntimeError(outcome["error"])
        return outcome["result"]


@contextmanager
def running(kind, libraries, address):
    command = ["java", "-cp", f"{libraries}/*", HERE / "Steps.java"] if kind == "java" else ["node", HERE / "steps.js"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"NODE_PATH": libraries}}
    with subprocess.Popen([*command, address], text=True, **options) as process:
        try:
            # kafkajs drops the error of `setOffsets`' commit, whatever the answer, so no broker can make it report one.
            yield Program(process, lacks=["commit"] if kind == "kafkajs" else [])
        finally:
            process.kill()


def check_reset(kafka, log):
    prepare(log)
    for partitions in (1, 3):
        log.alter_topic("t", partitions=partitions, force=True)
        kafka.reset_to_latest()
        assert saved_positions(log, "g") == [20, 0, 0][:partitions]
        kafka.reset_to_earliest()
        assert saved_positions(log, "g") == [0] * partitions


def main(kind, libraries):
    with ProcessCluster(1) as cluster, connect(cluster.address) as log, outages_of(cluster) as outage:
        with running(kind, libraries, outage.address) as kafka:
            if kind == "kafkajs":
                check_reset(kafka, log)
            check_records(kafka, outage, log)
            check_admin(kafka, outage, log)
        check_logs(cluster)
    print("Every failure was retried or reported.")


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("java", "kafkajs"):
        sys.exit(__doc__)
    main(*sys.argv[1:])
