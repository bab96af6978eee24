"""Kafka's record batch (magic 2) as a payload. It is stored as it arrived, and its base offset is set on the way out.

This needs no library. Whatever looks at single records is in `kafka_records`, which needs the extra.
"""

import struct
from importlib.util import find_spec
from typing import Self

from fastcrc import crc32
from msgspec import Struct
from msgspec.structs import astuple, replace

from .errors import Rejected
from .limits import MAX_BATCH_BYTES, MAX_BATCH_RECORDS

INSTALL_KAFKA_EXTRA = "run `pip install 'quorumlog[kafka]'`"

MAGIC = 2
CODEC_MASK = 0x07
APPEND_TIME_ATTRIBUTE = 0x08
TRANSACTIONAL_ATTRIBUTE = 0x10
CONTROL_ATTRIBUTE = 0x20

_HEADER = struct.Struct(">qiibIhiqqqhii")
KAFKA_HEADER_BYTES = _HEADER.size
_PLACE = struct.Struct(">qii")  # base offset, length and leader epoch, which the checksum leaves out
_UNCOUNTED_BYTES = 12  # the length counts what follows it
_MAGIC_AT = 16
_CHECKED_FROM = 21
_NO_LEADER_EPOCH = -1


class Corrupt(Rejected):
    """The bytes are not those that the producer sent."""


class TooLarge(Rejected):
    """The batch passes a limit once it is decompressed."""


class BadTimestamp(Rejected):
    """A record has no time of its producer's."""


class KafkaHeader(Struct, gc=False):
    """The fields of a Kafka batch's header, in their order on the wire."""

    base_offset: int
    length: int
    leader_epoch: int
    magic: int
    checksum: int
    attributes: int
    last_offset_delta: int
    first_ms: int
    newest_ms: int
    producer_id: int
    epoch: int
    sequence: int
    count: int

    @classmethod
    def of(cls, data: bytes | memoryview) -> Self:
        return cls(*_HEADER.unpack_from(data))


def has_kafka_extra() -> bool:
    return all(map(find_spec, ("aiokafka", "cramjam", "kafka")))


def check_header(data: bytes | memoryview) -> KafkaHeader:
    """Raise Rejected unless this is one whole batch of a kind that can be stored. Its records are not looked at."""
    if len(data) > _MAGIC_AT and data[_MAGIC_AT] < MAGIC:
        raise Rejected(f"the records have Kafka's format {data[_MAGIC_AT]}; use a client for Kafka 0.11 or later")
    if len(data) < KAFKA_HEADER_BYTES:
        raise Rejected(f"a Kafka batch has a header of {KAFKA_HEADER_BYTES} bytes; this one is {len(data)} in all")
    header = KafkaHeader.of(data)
    if header.magic != MAGIC:
        raise Corrupt(f"the batch has format {header.magic}, which Kafka does not have")
    if header.length != len(data) - _UNCOUNTED_BYTES:
        raise Rejected("the records for a partition must be exactly one whole batch")
    if crc32.iscsi(memoryview(data)[_CHECKED_FROM:]) != header.checksum:
        raise Corrupt("the batch fails its checksum")
    if header.attributes & (TRANSACTIONAL_ATTRIBUTE | CONTROL_ATTRIBUTE):
        raise Rejected("Quorumlog has no transactions: unset transactional.id")
    if header.attributes & APPEND_TIME_ATTRIBUTE:
        raise BadTimestamp("a record's timestamp is its producer's, and the batch asks for the broker's")
    if header.count < 1 or header.last_offset_delta != header.count - 1:
        raise Rejected(f"the batch states {header.count} records, and offsets from 0 to {header.last_offset_delta}")
    if header.count > MAX_BATCH_RECORDS:
        raise TooLarge(f"a batch holds up to {MAX_BATCH_RECORDS:,} records; this one has {header.count:,}")
    if len(data) - KAFKA_HEADER_BYTES > MAX_BATCH_BYTES:
        raise TooLarge(f"a batch of {len(data):,} bytes is over the limit of 8 MiB: lower batch.size")
    if header.producer_id >= 0 and min(header.epoch, header.sequence) < 0:
        raise Rejected("the batch has a producer id, and a negative epoch or sequence")
    return header


def placed(data: bytes | bytearray | memoryview, position: int) -> tuple[bytes, memoryview]:
    """The batch with `position` as its base offset, in two pieces so that it is not copied."""
    return _PLACE.pack(position, len(data) - _UNCOUNTED_BYTES, _NO_LEADER_EPOCH), memoryview(data)[_PLACE.size :]


def plain_header(header: KafkaHeader, records_bytes: int) -> bytes:
    """The header that the batch would have without compression. Its checksum is not updated."""
    length = KAFKA_HEADER_BYTES - _UNCOUNTED_BYTES + records_bytes
    return _HEADER.pack(*astuple(replace(header, length=length, attributes=0)))
