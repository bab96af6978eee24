"""A program written against 0.1.0's manual, which keeps a cluster under load: `application.py SERVERS NAME`.

For each line of its input it waits until every worker has made progress, and prints a line. At the end of its input it
checks that each record it wrote is stored once and in order, and was read and consumed. Any error ends it.
"""

import itertools
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import quorumlog
from quorumlog import Client

SERVERS, NAME = sys.argv[1:]
PARTITIONS = 3
STEPS = 10  # that count as progress

done = Counter()
ending = threading.Event()
followed, consumed = [], set()


def steps(worker):
    while not ending.wait(0.03):
        yield done[worker]
        done[worker] += 1


def produce():
    with log.producer(f"{NAME}-bulk") as producer:
        for n in steps(produce):
            for partition in range(PARTITIONS):
                producer.send(str(n), partition=partition)
            if n % STEPS == 0:
                producer.flush()


def relay():
    for n in steps(relay):
        assert log.append(f"{NAME}-outbox", str(n), source="relay", sequence=n).position == n
        assert log.append(f"{NAME}-outbox", str(n), source="relay", sequence=n).duplicate


def change():
    for n in steps(change):
        log.append(f"{NAME}-stream", str(n), key="order", expected_version=n)


def administer():
    log.create_topic(f"{NAME}-brief")
    log.alter_topic(f"{NAME}-brief", partitions=2, retention_bytes=4096)
    log.delete_topic(f"{NAME}-brief")
    assert log.status().brokers


def follow():
    for record in reader:
        followed.append(int(record.value))
        done[follow] += 1


def consume():
    with consumer:
        for record in consumer:
            consumed.add((record.partition, int(record.value)))
            done[consume] += 1


def wait_until(condition):
    while not condition():
        for job in jobs:
            if job.done():
                job.result()
        time.sleep(0.01)


def numbers(topic, **options):
    return [int(record.value) for record in log.read(f"{NAME}-{topic}", **options)]


writers, readers = [produce, relay, change], [follow, consume]
with ThreadPoolExecutor(len(writers + readers)) as threads, Client(SERVERS, timeout=90) as log:
    log.create_topic(f"{NAME}-bulk", partitions=PARTITIONS, segment_bytes=4096, retention_ms=86_400_000)
    log.create_topic(f"{NAME}-outbox")
    log.create_topic(f"{NAME}-stream", index_keys=True)
    reader = log.read(f"{NAME}-outbox", follow=True)
    consumer = log.consumer(f"{NAME}-bulk", group=NAME)
    jobs = [threads.submit(worker) for worker in writers + readers]
    print(quorumlog.__file__, flush=True)
    for _ in sys.stdin:
        goals = {worker: done[worker] + 2 * STEPS for worker in writers + readers}
        wait_until(lambda goals=goals: all(done[worker] >= goal for worker, goal in goals.items()))
        administer()
        print("progress", flush=True)
    ending.set()
    for job in jobs[: len(writers)]:
        job.result()

    for partition in range(PARTITIONS):
        assert numbers("bulk", partition=partition) == list(range(done[produce]))
    assert numbers("outbox") == list(range(done[relay]))
    assert numbers("stream", key="order") == list(range(done[change]))
    everything = set(itertools.product(range(PARTITIONS), range(done[produce])))
    wait_until(lambda: len(followed) >= done[relay] and consumed == everything)
    assert followed == list(range(done[relay]))
    reader.close()
    consumer.stop()
    jobs[-1].result()
    assert log.describe_group(NAME).lag == 0
