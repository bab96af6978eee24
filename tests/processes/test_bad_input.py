"""Bad input gets a clear error, and the broker carries on with all that it had."""

import contextlib
import socket
import struct

import lz4.block
import pytest
from fastcrc import crc32
from msgspec.structs import replace

from quorumlog import Rejected, TopicNotFound
from quorumlog.net.framing import FrameReader, encode_frame
from quorumlog.net.handshake import GREETINGS, ClientHello, Unwelcome, Welcome, encode_hello
from quorumlog.protocol.addresses import Address
from quorumlog.protocol.batch import Codec, Kind, pack_batch
from quorumlog.protocol.columns import Columns
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.limits import MAX_BATCH_BYTES, MAX_FRAME_BYTES, MAX_RECORD_BYTES
from quorumlog.protocol.replies import ANSWERS, Appended, Code, Failure, Pulse
from quorumlog.protocol.requests import Append, Call
from quorumlog.tools.local_cluster import free_ports

from .support import MAX_WAIT_S, failure, values, wait_until_settled


class Wire:
    """A connection that sends whatever it is given."""

    def __init__(self, address):
        address = Address.parse(address)
        self._socket = socket.create_connection((address.host, address.port), MAX_WAIT_S)
        self._frames = FrameReader()
        self.send = self._socket.sendall
        self.close = self._socket.close

    def greet(self):
        self.send(encode_hello(ClientHello()))
        assert isinstance(self.receive(GREETINGS), Welcome)

    def receive(self, decoder):
        """The next message, or None once the broker has closed the connection."""
        while (message := self._frames.next(decoder)) is None:
            if not (data := self._socket.recv(65536)):
                return None
            self._frames.feed(data)
        return message

    def reply(self):
        while isinstance(reply := self.receive(ANSWERS).reply, Pulse):
            pass
        return reply


@pytest.fixture
def guarded(cluster, client, topic):
    """A topic that must hold its one record, and nothing else, when the test ends."""
    client.append(topic, "before")
    yield topic
    client.append(topic, "after")
    assert values(client, topic) == [b"before", b"after"]
    assert cluster.running() == cluster.ids


@pytest.fixture
def wire(cluster, client, guarded):
    with contextlib.closing(Wire(cluster.address_of(wait_until_settled(client, guarded)[0].leader))) as wire:
        yield wire


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        pytest.param(b"GET / HTTP/1.1\r\n\r\n", "Quorumlog's own protocol", id="http"),
        pytest.param(b"QLOG\x63\x00", "wire version 99", id="newer-version"),
        pytest.param(b"QLOG\x01\x00" + struct.pack("<II", 2**31, 0), "over the limit", id="oversized"),
        pytest.param(encode_hello("hi"), "known message", id="not-a-hello"),
    ],
)
def test_bad_opening_is_refused_with_the_reason(wire, data, expected):
    wire.send(data)
    refusal = wire.receive(GREETINGS)
    assert isinstance(refusal, Unwelcome)
    assert expected in refusal.reason
    assert wire.receive(GREETINGS) is None


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        pytest.param(struct.pack("<II", MAX_FRAME_BYTES + 1, 0), "over the limit", id="oversized"),
        pytest.param(struct.pack("<II", 3, 0) + b"abc", "checksum", id="damaged"),
        pytest.param(encode_frame([1, [99]]), "known message", id="unknown-request"),
    ],
)
def test_bad_frame_closes_its_connection_with_the_reason(wire, data, expected):
    wire.greet()
    wire.send(data)
    assert expected in wire.reply().message
    assert wire.receive(ANSWERS) is None


def batch_of(value=b"x", **changes):
    envelope, body = pack_batch(Columns((), [value], [0]))
    return replace(envelope, producer_id=1, **changes).wrap(body)


def swelling_batch(stated_bytes):
    body = lz4.block.compress(bytes(2 * MAX_BATCH_BYTES), store_size=False)
    envelope, _ = pack_batch(Columns((), [b"x"], [0]))
    changes = {"codec": Codec.LZ4_BLOCK, "uncompressed_bytes": stated_bytes, "checksum": crc32.iscsi(body)}
    return replace(envelope, producer_id=1, **changes).wrap(body)


@pytest.mark.parametrize(
    ("make_batch", "expected"),
    [
        pytest.param(lambda: batch_of(checksum=1), "fails its checksum", id="checksum"),
        pytest.param(lambda: batch_of(count=2), "stated count of 2", id="count"),
        pytest.param(lambda: batch_of(count=0), "from 1 to 65,536 records", id="empty"),
        pytest.param(lambda: batch_of()[:20], "header", id="cut-short"),
        pytest.param(lambda: batch_of(kind=Kind.SEAL), "cannot be appended", id="leaders-kind"),
        pytest.param(lambda: swelling_batch(2 * MAX_BATCH_BYTES), "limit of 8 MiB", id="too-large"),
        pytest.param(lambda: swelling_batch(MAX_BATCH_BYTES), "does not decompress within", id="larger-than-stated"),
        pytest.param(lambda: batch_of(bytes(MAX_RECORD_BYTES + 1)), "limit of 4 MiB", id="large-record"),
    ],
)
def test_bad_batch_is_rejected_with_the_reason(client, wire, make_batch, expected):
    wire.greet()
    wire.send(encode_frame(Call(1, Append(PartitionId(client.topics()[0].id, 0), make_batch()))))
    match wire.reply():
        case Failure(Code.REJECTED, reason) | Appended(Kind.REJECTED, _, reason):
            assert expected in reason
        case other:
            pytest.fail(f"expected a rejection, not {other}")


def test_record_over_the_limit_is_refused(client, guarded):
    with pytest.raises(Rejected, match="limit of 4 MiB"):
        client.append(guarded, bytes(MAX_RECORD_BYTES), key="k")


@pytest.mark.parametrize(
    ("bad_line", "fault"),
    [
        pytest.param(b'{"user": {}}', "has no field 'user.id'", id="no-key"),
        pytest.param(b"x" * (MAX_RECORD_BYTES + 1), "is over the limit of 4 MiB", id="too-long"),
    ],
)
def test_append_stops_at_a_bad_line_and_says_how_far_it_came(cluster, client, topic, bad_line, fault):
    good = [b'{"user": {"id": 1}}', b'{"user": {"id": 2}}']
    text = b"\n".join([*good, b"", bad_line, *good])
    line = failure("append", topic, "--key-field", "user.id", server=cluster.address, input=text)
    assert line.startswith(f"error: line 4 {fault}")
    assert line.endswith(f"appended 2 records to {topic}")
    assert values(client, topic) == good


def test_unknown_topic_is_named_and_not_made(cluster, client):
    for command in (["append"], ["read"], ["topic", "describe"], ["topic", "delete", "--yes"]):
        line = failure(*command, "absent", server=cluster.address, input=b"x\n")
        assert line.startswith("error: there is no topic absent: `quorumlog topic list` shows")
    with pytest.raises(TopicNotFound):
        client.append("absent", "x")
    assert client.topics() == []


def test_port_in_use_is_named(cluster, guarded, tmp_path):
    line = failure("serve", "--listen", cluster.address_of(1), "--data", tmp_path)
    assert cluster.address_of(1) in line
    assert "in use" in line


def test_data_directory_in_use_is_named(cluster, guarded):
    line = failure("serve", "--listen", f"127.0.0.1:{free_ports(1)[0]}", "--data", cluster.directory(1))
    assert str(cluster.directory(1)) in line
    assert "in use" in line


def test_data_directory_of_another_broker_is_refused(cluster, guarded):
    cluster.kill(1)
    line = failure("serve", "--id", 2, "--listen", cluster.address_of(1), "--data", cluster.directory(1))
    assert "broker 1" in line
    assert str(cluster.directory(1)) in line
    cluster.start(1)
