"""A consumer to run as a process: `member.py SERVER TOPIC GROUP JOURNAL`. SIGTERM stops it cleanly.

For each record it adds a line to the journal, which members share: process id, assignment, partition, position, value.
"""

import os
import signal
import sys
import time

from quorumlog import Client

SESSION_S = 2
WORK_S = 0.001


def main(server, topic, group, journal_path):
    journal = os.open(journal_path, os.O_WRONLY | os.O_APPEND)
    assignments = {}
    with Client(server, timeout=90) as log, log.consumer(topic, group=group, session_timeout=SESSION_S) as consumer:
        signal.signal(signal.SIGTERM, lambda *_: consumer.stop())
        for record in consumer:
            time.sleep(WORK_S)  # so that a kill is likely to find a record in hand
            # The public API does not say where one assignment of a partition ends and the next begins.
            assignment = assignments.setdefault(consumer._buffer._served[record.partition], len(assignments))
            fields = os.getpid(), assignment, record.partition, record.position, record.value
            os.write(journal, b"%d %d %d %d %b\n" % fields)


if __name__ == "__main__":
    main(*sys.argv[1:])
