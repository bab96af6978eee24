"""A Kafka client that sends exactly what it is told, to one address."""

import socket
import ssl
import struct

from quorumlog.gateway.kafka.wire import _build, _layout, api_key_of
from quorumlog.protocol.addresses import Address

MAX_WAIT_S = 60


class Closed(Exception):
    """The server has closed the connection."""


def frame(name, version, correlation_id=1, **fields):
    body = bytes(_build(_layout(f"{name}Request"), fields).encode(version=version))
    return framed(header(api_key_of(name), version, correlation_id) + body)


def header(api_key, version, correlation_id=1):
    return struct.pack(">hhih", api_key, version, correlation_id, 3) + b"raw"


def framed(data):
    return struct.pack(">i", len(data)) + data


def produce_fields(topic, records, partition=0, acks=-1, **more):
    data = [{"name": topic, "partition_data": [{"index": partition, "records": records}]}]
    return {"acks": acks, "timeout_ms": 30_000, "topic_data": data} | more


def fetch_fields(topic, offsets, partition_max_bytes=1 << 20, **more):
    wanted = [{"partition": n, "fetch_offset": at, "partition_max_bytes": partition_max_bytes} for n, at in offsets]
    return {"topics": [{"topic": topic, "partitions": wanted}], "forgotten_topics_data": []} | more


class Raw:
    def __init__(self, address):
        self.address = address
        parsed = Address.parse(address)
        self.socket = socket.create_connection((parsed.host, parsed.port), MAX_WAIT_S)
        self._sent = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def secure(self, ca):
        self.socket = ssl.create_default_context(cafile=ca).wrap_socket(self.socket, server_hostname="127.0.0.1")

    def send(self, name, version, **fields):
        """Gives a function that waits for the response."""
        self._sent = correlation_id = self._sent + 1
        self.socket.sendall(frame(name, version, correlation_id, **fields))
        return lambda: self.receive(name, version, correlation_id)

    def receive(self, name, version, correlation_id=1):
        data = self._exactly(struct.unpack(">i", self._exactly(4))[0])
        assert struct.unpack_from(">i", data)[0] == correlation_id
        return _layout(f"{name}Response").decode(data[4:], version=version)

    def call(self, name, version, **fields):
        return self.send(name, version, **fields)()

    def is_closed(self):
        """This waits for the server to close it, or to send something."""
        try:
            self._exactly(1)
        except Closed:
            return True
        return False

    def produce(self, topic, records, version=8, **options):
        return (
            self.call("Produce", version, **produce_fields(topic, records, **options))
            .responses[0]
            .partition_responses[0]
        )

    def fetch(self, topic, offset, partition=0, version=11, **options):
        return (
            self.call("Fetch", version, **fetch_fields(topic, [(partition, offset)], **options))
            .responses[0]
            .partitions[0]
        )

    def offset(self, topic, time_ms, partition=0):
        wanted = [{"name": topic, "partitions": [{"partition_index": partition, "timestamp": time_ms}]}]
        return self.call("ListOffsets", 5, topics=wanted).topics[0].partitions[0]

    def create(self, name, partitions=1, replicas=1, configs=None, assignments=(), **more):
        wanted = {"name": name, "num_partitions": partitions, "replication_factor": replicas}
        wanted |= {"configs": [{"name": n, "value": v} for n, v in (configs or {}).items()]}
        return self.call("CreateTopics", 4, topics=[wanted | {"assignments": list(assignments)}], **more).topics[0]

    def _exactly(self, size):
        data = bytearray()
        while len(data) < size:
            try:
                piece = self.socket.recv(size - len(data))
            except ConnectionResetError:
                piece = b""
            if not piece:
                raise Closed
            data += piece
        return bytes(data)
