"""Malformed requests and decompression bombs close their own connection, and disturb no other."""

import random
import struct

import pytest

from tests.processes.support import values
from tests.protocol.kafka_batches import CODECS, batch, bomb

from .raw import Raw, fetch_fields, frame, framed, header, produce_fields

pytestmark = pytest.mark.thorough

MALFORMED = {
    "an empty frame": framed(b""),
    "a frame over the limit": struct.pack(">i", 17 << 20),
    "HTTP": b"GET / HTTP/1.1\r\n\r\n",
    "the native protocol": b"QLOG\1\0",
    "TLS": b"\x16\x03\x01\x02\x00",
    "a count of two billion": framed(header(3, 1) + struct.pack(">i", 2**31 - 1)),
    "millions of names": framed(header(3, 1) + struct.pack(">i", 4_000_000) + bytes(8_000_000)),
    "a null name": framed(header(3, 1) + struct.pack(">ih", 1, -2)),
    "a name that is not UTF-8": framed(header(3, 1) + struct.pack(">ih", 1, 1) + b"\xff"),
    "records past the frame": framed(frame("Produce", 8, **produce_fields("t", batch(b"a")))[4:-1]),
}


@pytest.fixture
def follower(cluster, client, topic):
    """The address of a listener that must forward. Throughout the test another connection to it awaits a record."""
    address = cluster.kafka_address_of(cluster.leader(topic) % 3 + 1)
    with Raw(address) as bystander:
        wait = bystander.send("Fetch", 11, **fetch_fields(topic, [(0, 0)], max_wait_ms=170_000, min_bytes=1))
        yield address
        client.append(topic, b"last")
        [fetched] = wait().responses[0].partitions
        assert fetched.error_code == 0 and b"last" in bytes(fetched.records)
    assert values(client, topic) == [b"last"]
    assert cluster.running() == cluster.ids


def test_malformed_request_closes_its_connection(follower):
    for name, data in MALFORMED.items():
        with Raw(follower) as kafka:
            kafka.socket.sendall(data)
            assert kafka.is_closed(), name


def test_bomb_is_answered_and_closes_its_connection(follower, topic):
    for codec in CODECS:
        with Raw(follower) as kafka:
            refused = kafka.produce(topic, bomb(codec))
            assert refused.error_code == 10 and "8 MiB" in refused.error_message
            assert kafka.is_closed()


def test_fields_beyond_the_native_protocols_limits_reach_no_other_broker(follower):
    offers = [{"name": str(n), "metadata": b""} for n in range(17)]
    with Raw(follower) as kafka:
        assert kafka.call("Heartbeat", 3, group_id="g", member_id="m" * 300).error_code == 42
        joined = kafka.call("JoinGroup", 3, group_id="g", session_timeout_ms=9000, protocol_type="t", protocols=offers)
        assert joined.error_code == 42


def test_damaged_requests_are_answered_or_closed(follower, client):
    """The cluster's logs are searched for tracebacks at the end."""
    name, draw = client.create_topic("damaged").name, random.Random(1)
    position = {"partition_index": 0, "committed_offset": 1, "committed_metadata": "m"}
    setting = {"resource_type": 2, "resource_name": name, "configs": [{"name": "retention.ms", "value": "99999"}]}
    requests = [
        frame("Produce", 8, **produce_fields(name, batch(b"a"))),
        frame("Fetch", 11, **fetch_fields(name, [(0, 0)])),
        frame("ListOffsets", 5, topics=[{"name": name, "partitions": [{"partition_index": 0, "timestamp": 5}]}]),
        frame("Metadata", 8, topics=[{"name": name}]),
        frame("OffsetCommit", 7, group_id="g", topics=[{"name": name, "partitions": [position]}]),
        frame("OffsetFetch", 5, group_id="g", topics=[{"name": name, "partition_indexes": [0]}]),
        frame("SyncGroup", 3, group_id="g", member_id="m", assignments=[{"member_id": "m", "assignment": b"a"}]),
        frame("IncrementalAlterConfigs", 0, resources=[setting]),
        frame("DescribeGroups", 4, groups=["g"]),
    ]
    closed = 0
    for request in requests * 40:
        damaged = bytearray(request)
        damaged[draw.randrange(12, len(damaged))] = draw.choice([0, 0x7F, 0x80, 0xFF])
        with Raw(follower) as kafka:
            kafka.socket.sendall(damaged)
            closed += kafka.is_closed()
    assert 0 < closed < 300
