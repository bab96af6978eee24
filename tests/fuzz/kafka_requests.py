"""A Kafka request, as the listener reads it. An input is its frame, without the length."""

import struct

from quorumlog.gateway.kafka.apis import API_VERSIONS, APIS
from quorumlog.gateway.kafka.wire import RequestReader
from quorumlog.protocol.errors import ProtocolError
from quorumlog.protocol.limits import MIB

from .words import KAFKA

MAX_ALLOCATED_BYTES = 4 * MIB
WORDS = KAFKA


def seeds():
    for key, api in APIS.items():
        for version in range(api.first_version, api.last_version + 1):
            writer = _Writer(struct.pack(">hhih", key, version, 1, 1) + b"c")
            if api is not API_VERSIONS:
                writer.body(api.name, version)
            yield writer.written


def parse(data):
    reader = RequestReader(data)
    try:
        header = reader.header()
        api = APIS.get(header.api_key)
        if api is None or not api.first_version <= header.version <= api.last_version:
            return False
        if api is not API_VERSIONS:
            reader.body(api.name, header.version)
    except ProtocolError:
        return False
    return True


class _Writer(RequestReader):
    """Makes up each field as it is asked for. Every number and length is 1, so each array has an item."""

    def __init__(self, header):
        super().__init__(b"")
        self.written = header

    def _take(self, size_bytes):
        field = (1).to_bytes(size_bytes)
        self.written += field
        return memoryview(field)
