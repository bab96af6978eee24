"""A member of a group, as a process: it prints its partitions whenever they change, and each record that it commits."""

import json
import sys
from contextlib import suppress

from confluent_kafka import Consumer, KafkaException


def main(servers, topic, strategy):
    settings = {"bootstrap.servers": servers, "group.id": topic, "auto.offset.reset": "earliest", "log_level": 0}
    settings |= {"session.timeout.ms": 6000, "heartbeat.interval.ms": 200, "partition.assignment.strategy": strategy}
    consumer, held = Consumer(settings | {"enable.auto.commit": False}), None
    consumer.subscribe([topic])
    while True:
        if records := [it.value().decode() for it in consumer.consume(100, 0.1) if not it.error()]:
            print(json.dumps({"records": records}), flush=True)
        with suppress(KafkaException):  # there is nothing new, or a rebalance is under way
            consumer.commit(asynchronous=False)
        if held != (held := sorted(it.partition for it in consumer.assignment())):
            print(json.dumps({"held": held}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
