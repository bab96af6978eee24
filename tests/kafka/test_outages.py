"""Kafka's clients while brokers and members die."""

import json
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

from tests.processes.support import MAX_WAIT_S, new_name, saved_positions, values, wait_until

from .raw import Raw

pytestmark = pytest.mark.thorough


def test_idempotent_producer_loses_doubles_and_reorders_nothing_through_leader_kills(cluster, client, topic):
    from confluent_kafka import Producer

    outcomes, sent = [], []
    settings = {"bootstrap.servers": cluster.kafka_address, "enable.idempotence": True, "batch.num.messages": 20}
    settings |= {
        "reconnect.backoff.max.ms": 200,
        "on_delivery": lambda error, it: outcomes.append(error or it.offset()),
    }

    def send(count):
        for _ in range(count):
            sent.append(b"%d" % len(sent))
            producer.produce(topic, sent[-1])

    with Producer(settings | {"log_level": 0}) as producer:
        for _ in range(4):
            leader = cluster.leader(topic)
            send(3000)
            while len(outcomes) < len(sent) - 2900:
                producer.poll(0.01)
            cluster.kill(leader)
            send(500)
            assert producer.flush(MAX_WAIT_S) == 0
            cluster.start(leader)
    assert outcomes == list(range(len(sent)))
    assert values(client, topic) == sent


def test_broker_names_only_live_ones_unless_it_is_cut_off(cluster):
    def named():
        return [it.node_id for it in kafka.call("Metadata", 8, topics=[]).brokers]

    with Raw(cluster.kafka_address_of(1)) as kafka:
        cluster.kill(3)
        wait_until(lambda: named() == [1, 2])
        cluster.kill(2)
        wait_until(lambda: named() == [1, 2, 3])


class Member:
    def __init__(self, stack, *arguments):
        self.held, self.records = [], []
        command = [sys.executable, "-m", "tests.kafka.member", *arguments]
        self.process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        listener = threading.Thread(target=self._listen)
        listener.start()
        stack.callback(listener.join)
        stack.callback(self.process.kill)

    def _listen(self):
        for said in map(json.loads, self.process.stdout):
            self.held = said.get("held", self.held)
            self.records += said.get("records", [])


@pytest.mark.parametrize("strategy", ["range", "cooperative-sticky"])
def test_group_of_three_rebalances_through_member_and_coordinator_deaths(cluster, client, strategy):
    topic, written = client.create_topic(new_name(), partitions=6).name, []

    def settle(*live):
        """The partitions are shared out evenly, and what is then written is consumed and committed."""
        wait_until(lambda: sorted(n for it in live for n in it.held) == list(range(6)) and all(it.held for it in live))
        for partition in range(6):
            written.append(str(len(written)))
            client.append(topic, written[-1], partition=partition)
        wait_until(lambda: saved_positions(client, topic) == [len(written) // 6] * 6)

    with ExitStack() as stack:
        members = [Member(stack, cluster.kafka_address, topic, strategy) for _ in range(3)]
        settle(*members)
        members[0].process.kill()
        settle(*members[1:])
        # Each broker in turn: so whichever leads the groups, and whichever listener a member calls its coordinator.
        for broker in cluster.ids:
            cluster.kill(broker)
            if broker == 1:
                members.append(Member(stack, cluster.kafka_address, topic, strategy))
            settle(*members[1:])
            cluster.start(broker)
    assert {record for it in members for record in it.records} == set(written)
