"""Retention on real disks."""

from random import Random

import pytest

from quorumlog import PositionOutOfRange
from quorumlog.protocol.limits import KIB

from .support import call, connect, failure, log_bytes, new_name, values, wait_until, wait_until_settled

SEGMENT_BYTES = 32 * KIB
RETENTION_BYTES = 128 * KIB
BOUND_BYTES = RETENTION_BYTES + 3 * SEGMENT_BYTES


def value_at(position):
    return Random(position).randbytes(KIB)  # compression would shrink anything regular


def fill(client, topic, positions):
    for first in positions[::8]:
        assert client.append_batch(topic.name, map(value_at, range(first, first + 8))).position == first


def wait_until_bounded(cluster, topic):
    wait_until(lambda: all(log_bytes(cluster, broker_id, topic) < BOUND_BYTES for broker_id in cluster.running()))


def test_disk_use_stays_bounded_and_trimmed_positions_are_out_of_range(cluster, client):
    topic = client.create_topic(new_name(), retention_bytes=RETENTION_BYTES, segment_bytes=SEGMENT_BYTES)
    for first in range(0, 1536, 512):
        fill(client, topic, range(first, first + 512))
        wait_until_bounded(cluster, topic)
    client.alter_topic(topic.name, retention_bytes=0)  # so that the start stands still for the checks
    client.append(topic.name, value_at(1536))
    records = list(client.read(topic.name))
    start = records[0].position
    assert [record.value for record in records] == list(map(value_at, range(start, 1537)))
    assert len(records) * KIB >= RETENTION_BYTES - SEGMENT_BYTES
    with pytest.raises(PositionOutOfRange) as raised:
        client.read(topic.name, start=start - 1)
    assert (raised.value.start, raised.value.end) == (start, 1537)
    assert f"retention keeps {start}-1536" in failure("read", topic.name, "--from", 0, by=call, server=cluster.address)


@pytest.mark.thorough
def test_follower_that_was_down_past_the_start_catches_up_and_serves_as_leader(cluster, client):
    topic = client.create_topic(new_name(), retention_bytes=RETENTION_BYTES, segment_bytes=SEGMENT_BYTES)
    fill(client, topic, range(16))
    leader, _, absent = wait_until_settled(client, topic.name)[0].replicas
    cluster.kill(absent)
    fill(client, topic, range(16, 640))
    wait_until_bounded(cluster, topic)
    cluster.start(absent)
    client.transfer_leader(topic.name, 0, to=absent)
    cluster.kill(leader)
    fill(client, topic, range(640, 648))

    def check_own_copy():
        with connect(cluster.address_of(absent)) as near:
            wait_until(lambda: near.positions(topic.name, consistency="local")[0].end == 648)
            own = values(near, topic.name, consistency="local")
        assert RETENTION_BYTES - SEGMENT_BYTES <= len(own) * KIB < BOUND_BYTES
        assert own == list(map(value_at, range(648 - len(own), 648)))
        assert 648 - len(own) <= client.positions(topic.name)[0].start

    assert cluster.leader(topic.name) == absent
    check_own_copy()
    cluster.kill(absent)
    cluster.start(absent)
    check_own_copy()


def test_retention_by_time_can_be_turned_on_later(cluster, client):
    topic = client.create_topic(new_name(), segment_bytes=SEGMENT_BYTES)
    fill(client, topic, range(320))
    assert client.positions(topic.name)[0].start == 0
    call("topic", "alter", topic.name, "--retention-time", "100ms", server=cluster.address)
    wait_until(lambda: client.positions(topic.name)[0].start * KIB >= 320 * KIB - 2 * SEGMENT_BYTES)
    wait_until_bounded(cluster, topic)
    assert client.append(topic.name, "next").position == 320
