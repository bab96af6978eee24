"""Conditional appends, named sources, streams by key and reading from a time."""

import json
from datetime import UTC, datetime, timedelta, timezone
from random import Random

import pytest

from quorumlog import Ack, Event, PositionConflict, Rejected

from .support import call, failure, new_name, values


@pytest.fixture
def streams(client):
    return client.create_topic(new_name(), partitions=3, index_keys=True, segment_bytes=4096).name


def at(time_ms):
    return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=time_ms)


def test_append_gets_its_expected_position_or_is_not_written(client, topic):
    assert client.append_batch(topic, [b"a", b"b"], expected_position=0) == Ack(0, 0, 2)
    for expected in (0, 1, 3):
        with pytest.raises(PositionConflict, match=f"next position is 2, not {expected}") as conflict:
            client.append(topic, b"lost", expected_position=expected)
        assert conflict.value.actual == 2
    client.append(topic, b"c", expected_position=2)
    assert values(client, topic) == [b"a", b"b", b"c"]


def test_source_writes_each_sequence_once_and_may_skip_some(client, topic):
    def send(sequence, source="outbox", **options):
        return client.append(topic, f"{source} {sequence}", source=source, sequence=sequence, **options)

    assert not send(0, expected_position=0).duplicate
    assert send(0, expected_position=0) == Ack(0, None, 0, duplicate=True)
    assert [send(n).duplicate for n in (5, 5, 3, 6)] == [False, True, True, False]
    with pytest.raises(PositionConflict):
        send(7, expected_position=0)
    assert not send(7).duplicate
    assert not send(1, source="other").duplicate
    assert values(client, topic) == [b"outbox 0", b"outbox 5", b"outbox 6", b"outbox 7", b"other 1"]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"expected_position": 0}, Rejected, "a key or a partition"),
        ({"source": "s", "sequence": 1}, Rejected, "a key or a partition"),
        ({"expected_version": 0, "partition": 0}, Rejected, "one key"),
        ({"expected_version": 0, "key": "k" * 70_000}, Rejected, "64 KiB"),
        ({"source": "s", "key": "k"}, ValueError, "go together"),
        ({"source": "", "sequence": 1, "key": "k"}, Rejected, "255"),
        ({"expected_position": -1, "key": "k"}, ValueError, "at least 0"),
    ],
)
def test_wrong_condition_is_refused_with_its_reason(client, streams, options, error, words):
    with pytest.raises(error, match=words):
        client.append(streams, b"x", **options)
    assert values(client, streams) == []


def test_each_key_is_a_stream_with_a_version(client, streams):
    random, keys = Random(1), [b"", b"a", b"b", b"c", b"d", b"long" * 100, "é".encode()]
    sent = [(random.choice([*keys, None]), b"%d" % n) for n in range(3000)]
    with client.producer(streams) as producer:
        for key, value in sent:
            producer.send(value, key=key, headers={"n": value})
    everything = list(client.read(streams))
    for key in keys:
        history = list(client.read(streams, key=key))
        assert [record.value for record in history] == [value for its_key, value in sent if its_key == key]
        assert history == [record for record in everything if record.key == key]
        assert list(client.read(streams, key=key, last=3)) == history[-3:]
        assert list(client.read(streams, key=key, start=history[5].position, limit=2)) == history[5:7]
        with pytest.raises(PositionConflict, match="is at version") as conflict:
            client.append(streams, b"stale", key=key, expected_version=len(history) - 1)
        assert conflict.value.actual == len(history)
        client.append_batch(streams, [b"x", b"y"], key=key, expected_version=len(history))
        client.append(streams, b"z", key=key, expected_version=len(history) + 2)
    assert values(client, streams, key="unused") == values(client, streams, key="unused", last=2) == []


def test_following_a_key_passes_over_other_keys(client):
    topic = client.create_topic(new_name(), index_keys=True).name
    client.append(topic, b"old", key="mine")
    with client.read(topic, key="mine", follow=True) as reader:
        assert next(reader).value == b"old"
        client.append(topic, b"theirs", key="other")
        client.append(topic, b"new", key="mine")
        assert (next(reader).value, next(client.read(topic, key="mine", last=1)).position) == (b"new", 2)


def test_key_cannot_be_sent_to_another_partition(client, streams):
    home = client.append(streams, b"x", key="k").partition
    with pytest.raises(Rejected, match="a key picks the partition"):
        client.append(streams, b"x", key="k", partition=(home + 1) % 3)
    with client.producer(streams) as producer, pytest.raises(Rejected, match="a key picks the partition"):
        producer.send(b"x", key="k", partition=(home + 1) % 3)


def test_only_a_topic_that_indexes_keys_has_streams_and_it_has_no_retention(client, topic, streams):
    with pytest.raises(Rejected, match="--index-keys"):
        client.read(topic, key="k")
    with pytest.raises(Rejected, match="--index-keys"):
        client.append(topic, b"x", key="k", expected_version=0)
    with pytest.raises(Rejected, match="cannot have a retention"):
        client.alter_topic(streams, retention_ms=1000)
    with pytest.raises(Rejected, match="cannot have a retention"):
        client.create_topic(new_name(), index_keys=True, retention_bytes=10**6)


def test_reading_from_a_time_starts_at_the_first_record_stamped_then_or_later(client):
    topic, random = client.create_topic(new_name(), segment_bytes=200_000).name, Random(2)
    stamps = [1000 + 10 * n + random.randint(-300, 300) for n in range(600)]
    for first in range(0, len(stamps), 6):
        client.append_batch(topic, [Event(random.randbytes(1000), timestamp=t) for t in stamps[first : first + 6]])
    for time_ms in [-5, 0, max(stamps), max(stamps) + 1, *random.sample(stamps, 15), *range(1000, 7000, 450)]:
        expected = [position for position, stamp in enumerate(stamps) if stamp >= time_ms][:1]
        assert [record.position for record in client.read(topic, start=at(time_ms), limit=1)] == expected
    elsewhere = at(stamps[300]).astimezone(timezone(timedelta(hours=5)))
    assert values(client, topic, start=elsewhere) == values(client, topic, start=at(stamps[300]))
    with pytest.raises(ValueError, match="time zone"):
        client.read(topic, start=datetime(2026, 1, 1))


def test_command_reads_by_key_and_from_a_time(cluster, client):
    topic = new_name()
    call("topic", "create", topic, "--index-keys", server=cluster.address)
    for n, key in enumerate("abab"):
        client.append(topic, str(n), key=key, timestamp=n * 1000)
    assert call("read", topic, "--key", "b", server=cluster.address).stdout == b"1\n3\n"
    later = call("read", topic, "--key", "a", "--from", "1970-01-01T00:00:01Z", "--json", server=cluster.address)
    assert json.loads(later.stdout)["value"] == "2"
    assert "cannot have a retention" in failure(
        "topic", "alter", topic, "--retention-time", "1d", by=call, server=cluster.address
    )
