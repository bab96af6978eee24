"""Consumer groups, while real consumers and brokers are killed and frozen."""

import itertools
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from .support import MAX_WAIT_S, new_name, saved_positions, wait_until

PARTITIONS = 6

# It holds its first record until it is told to go on.
HESITANT = """
import sys
from quorumlog import Client, PartitionLost

server, topic, group = sys.argv[1:]
with Client(server, timeout=90) as log:
    with log.consumer(topic, group=group, auto_commit=False, session_timeout=2) as consumer:
        print(next(consumer).position, flush=True)
        input()
        try:
            consumer.commit()
        except PartitionLost as error:
            print(error, flush=True)
        print(next(consumer).position, flush=True)
"""


@contextmanager
def python(*arguments):
    command = [sys.executable, "-P", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        try:
            yield process
        finally:
            process.kill()


class Crew:
    """The processes of one group, and a steady supply of records. Every look at the group checks it."""

    _BURST = 10

    def __init__(self, stack, cluster, client, journal_path):
        self.members = []
        self.sent = 0  # to each partition
        self.committed = [0] * PARTITIONS
        self.assignments = defaultdict(list)
        self._stack, self._client = stack, client
        self._topic, self._group = client.create_topic(new_name(), partitions=PARTITIONS).name, new_name()
        self._arguments = [Path(__file__).with_name("member.py"), cluster.address, self._topic, self._group]
        self._producer = stack.enter_context(client.producer(self._topic))
        self._journal = stack.enter_context(journal_path.open("w+"))
        self._unread = ""
        self._handled = [set() for _ in range(PARTITIONS)]
        self._committed_at_start = {}
        client.reset_group(self._group, self._topic, to="earliest")

    def start(self):
        member = self._stack.enter_context(python(*self._arguments, self._journal.name))
        self._committed_at_start[member.pid] = self.committed
        self.members.append(member)

    def kill_oldest(self):
        member = self.members.pop(0)
        member.kill()
        assert member.wait() == -signal.SIGKILL

    def wait_for_progress(self):
        """Until the live members share the partitions evenly, and each partition has committed a record sent since."""
        goal = self.sent + 1

        def reached():
            self._supply()
            group = self._look()
            shares = Counter(it.member and int(it.member.split("-")[-2]) for it in group.partitions)
            even = shares == {member.pid: PARTITIONS // len(self.members) for member in self.members}
            return even and min(self.committed) >= goal

        wait_until(reached)

    def finish(self):
        self._producer.flush()
        wait_until(lambda: self._look().lag == 0)
        for member in self.members:
            member.terminate()
        assert [member.wait(MAX_WAIT_S) for member in self.members] == [0] * len(self.members)
        self.members.clear()
        assert self._look().members == []

    def _supply(self):
        for position, partition in itertools.product(range(self.sent, self.sent + self._BURST), range(PARTITIONS)):
            self._producer.send(f"{partition}/{position}", partition=partition)
        self.sent += self._BURST

    def _look(self):
        assert all(member.poll() is None for member in self.members), "a member ended by itself"
        group = self._client.describe_group(self._group)
        before, self.committed = self.committed, [it.position for it in group.partitions]
        self._read_journal()
        for old, new, handled in zip(before, self.committed, self._handled, strict=True):
            assert new >= old, "a committed position went back"
            assert handled.issuperset(range(old, new)), "a record was committed and not handled"
        return group

    def _read_journal(self):
        *lines, self._unread = (self._unread + self._journal.read()).split("\n")
        for line in lines:
            *numbers, value = line.split()
            pid, assignment, partition, position = map(int, numbers)
            assert value == f"{partition}/{position}"
            assert position >= self._committed_at_start[pid][partition], "a new member began before a commit"
            self._handled[partition].add(position)
            self.assignments[pid, assignment].append(position)


@pytest.mark.thorough
def test_three_consumers_handle_every_record_in_order_while_they_and_the_brokers_are_killed(cluster, client, tmp_path):
    with ExitStack() as stack:
        crew = Crew(stack, cluster, client, tmp_path / "journal")
        for _ in range(3):
            crew.start()
        crew.wait_for_progress()
        for broker_id in cluster.ids:  # the first is the preferred coordinator
            crew.kill_oldest()
            cluster.kill(broker_id)
            crew.wait_for_progress()
            cluster.start(broker_id)
            crew.start()
            crew.wait_for_progress()
        crew.kill_oldest()
        crew.start()
        cluster.kill(*cluster.ids)
        cluster.start(*cluster.ids)
        crew.wait_for_progress()
        crew.finish()
    assert crew.committed == [crew.sent] * PARTITIONS
    assert len(crew.assignments) >= PARTITIONS + 4 * 2  # each kill moved two partitions
    for positions in crew.assignments.values():
        assert positions == list(range(positions[0], positions[0] + len(positions)))


def test_paused_member_cannot_commit_once_its_partition_has_moved_and_then_joins_again(cluster, client, topic):
    group = new_name()
    client.append_batch(topic, ["a", "b"])
    with python("-c", HESITANT, cluster.address, topic, group) as paused:
        assert paused.stdout.readline() == "0\n"
        paused.send_signal(signal.SIGSTOP)
        with client.consumer(topic, group=group, auto_commit=False) as successor:
            assert next(successor).position == 0
            paused.stdin.write("go on\n")
            paused.send_signal(signal.SIGCONT)
            assert paused.stdout.readline().startswith(f"this consumer lost {topic}/0 before it committed")
            assert saved_positions(client, group) in ([0], [None])  # the start is saved in the background
            successor.commit()
        assert paused.stdout.readline() == "1\n"
        assert paused.wait(MAX_WAIT_S) == 0


def test_handler_that_outlasts_its_session_keeps_its_membership(cluster, client, topic):
    group, clock_group = new_name(), new_name()
    client.append_batch(topic, ["a", "b"])
    with client.consumer(topic, group=group, session_timeout=2) as slow:
        assert next(slow).position == 0
        before = client.describe_group(group).members
        # A session as long, which begins later and is left to run out, shows that this one would have too.
        with python("-c", HESITANT, cluster.address, topic, clock_group) as silent:
            assert silent.stdout.readline() == "0\n"
        wait_until(lambda: client.describe_group(clock_group).state == "empty")
        assert client.describe_group(group).members == before
        slow.commit()
        assert saved_positions(client, group) == [1]
        assert next(slow).position == 1


def test_positions_and_members_outlive_the_killing_of_every_broker(cluster, client):
    topic, idle, busy = client.create_topic(new_name(), partitions=2).name, new_name(), new_name()
    client.append_batch(topic, list("abcde"), partition=1)
    with client.consumer(topic, group=idle) as consumer:
        assert [record.value for record in itertools.islice(consumer, 3)] == [b"a", b"b", b"c"]
        consumer.commit()
    with client.consumer(topic, group=busy, session_timeout=MAX_WAIT_S) as consumer:
        next(consumer)
        consumer.commit()
        members = client.describe_group(busy).members
        cluster.kill(*cluster.ids)
        cluster.start(*cluster.ids)
        assert next(consumer).value == b"b"
        consumer.commit()
        assert (saved_positions(client, busy)[1], client.describe_group(busy).members) == (2, members)
    with client.consumer(topic, group=idle, follow=False) as consumer:
        assert [record.value for record in consumer] == [b"d", b"e"]
