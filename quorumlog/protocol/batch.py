"""The batch envelope. A client packs a batch once; the same bytes are checked, written, replicated and served.

A batch is a fixed header, optional fields (a MessagePack map, absent when empty) and the payload. The leader stamps
the first position and the append time into the header. The checksum covers what follows the header.
"""

import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import Self

import lz4.block
from fastcrc import crc32
from msgspec import Struct
from msgspec.structs import astuple

from .columns import Columns, check_columns, pack_columns, unpack_columns
from .errors import Rejected
from .limits import MAX_BATCH_BYTES, MAX_BATCH_RECORDS
from .records import Record

BATCH_VERSION = 1
NATIVE_FORMAT = 0  # 1 is kept for Kafka's record batches
SEQUENCE_MODULUS = 2**31
MAX_EPOCH = 2**15 - 1

# The batch joins calls that must not share a validator's verdict.
MERGED_FLAG = 1

_HEADER = struct.Struct("<BBBBBqqqqhiIIII")
HEADER_BYTES = _HEADER.size
_COMPRESS_FROM_BYTES = 512


class Kind(IntEnum):
    """Clients send RECORDS. The others take no positions, and only a leader writes them."""

    RECORDS = 0
    SKIPPED = 1  # dropped by the validator
    REJECTED = 2  # the payload is the reason, as UTF-8
    UNMERGED = 3  # a merged batch met a validator; its calls must be sent apart
    TRIM = 4  # the payload names the log's new start
    SEAL = 5  # the topic is being deleted; nothing may follow


class Codec(IntEnum):
    NONE = 0
    LZ4_BLOCK = 1


class Envelope(Struct, gc=False):
    """The header's fields, in their order on the wire. A sequence counts records, as Kafka's does."""

    version: int = BATCH_VERSION
    kind: int = Kind.RECORDS
    payload_format: int = NATIVE_FORMAT
    codec: int = Codec.NONE
    flags: int = 0
    first_position: int = 0
    append_ms: int = 0
    newest_ms: int = 0
    producer_id: int = 0
    epoch: int = 0
    sequence: int = 0
    count: int = 0
    uncompressed_bytes: int = 0
    options_bytes: int = 0
    checksum: int = 0

    @classmethod
    def of(cls, batch: bytes) -> Self:
        if len(batch) < HEADER_BYTES:
            raise Rejected(f"a batch has a header of {HEADER_BYTES} bytes; this one is {len(batch)} bytes in all")
        if batch[0] != BATCH_VERSION:
            raise Rejected(f"the batch has format version {batch[0]}; this Quorumlog reads version {BATCH_VERSION}")
        return cls(*_HEADER.unpack_from(batch))

    def wrap(self, body: bytes | memoryview) -> bytes:
        """A batch of this header and `body`, which the checksum must already describe."""
        return _HEADER.pack(*astuple(self)) + body

    def wrap_note(self, kind: Kind, note: bytes = b"") -> bytes:
        """A batch without records that keeps this one's producer, sequence and count."""
        return Envelope(
            kind=kind,
            first_position=self.first_position,
            append_ms=self.append_ms,
            producer_id=self.producer_id,
            epoch=self.epoch,
            sequence=self.sequence,
            count=self.count,
            uncompressed_bytes=len(note),
            checksum=crc32.iscsi(note),
        ).wrap(note)

    @property
    def end_position(self) -> int:
        return self.first_position + self.count if self.kind == Kind.RECORDS else self.first_position


def kind_of(batch: bytes) -> int:
    return batch[1]


def body_of(batch: bytes) -> memoryview:
    return memoryview(batch)[HEADER_BYTES:]


def next_sequence(sequence: int, count: int) -> int:
    return (sequence + count) % SEQUENCE_MODULUS


def pack_batch(columns: Columns) -> tuple[Envelope, bytes]:
    """An envelope and its body. The sender fills in producer, epoch and sequence, and calls `wrap`."""
    payload = body = pack_columns(columns)
    _check_size(len(columns.values), len(payload))
    codec = Codec.NONE
    if len(payload) >= _COMPRESS_FROM_BYTES:
        compressed = lz4.block.compress(payload, store_size=False)
        if len(compressed) < len(payload):
            codec, body = Codec.LZ4_BLOCK, compressed
    envelope = Envelope(
        codec=codec,
        newest_ms=max(columns.timestamps),
        count=len(columns.values),
        uncompressed_bytes=len(payload),
        checksum=crc32.iscsi(body),
    )
    return envelope, body


def check_batch(envelope: Envelope, batch: bytes) -> None:
    """Raise Rejected unless every reader will be able to decode this batch. Sizes are checked before any work."""
    if envelope.kind != Kind.RECORDS or envelope.payload_format != NATIVE_FORMAT:
        raise Rejected(f"a batch of kind {envelope.kind} and format {envelope.payload_format} cannot be appended")
    if envelope.options_bytes or envelope.flags & ~MERGED_FLAG:
        raise Rejected("the batch uses options that this broker does not know; upgrade the brokers")
    _check_size(envelope.count, envelope.uncompressed_bytes)
    if len(batch) - HEADER_BYTES > envelope.uncompressed_bytes:
        raise Rejected(f"the batch is longer than its stated size of {envelope.uncompressed_bytes:,} bytes")
    check_columns(_payload(envelope, batch), envelope.count, envelope.newest_ms)


def read_batch(batch: bytes, topic: str, partition: int) -> Iterable[Record]:
    """The records of a batch of kind RECORDS that `check_batch` has passed."""
    envelope = Envelope.of(batch)
    return unpack_columns(_payload(envelope, batch)).records(topic, partition, envelope.first_position)


def _check_size(count: int, size_bytes: int) -> None:
    if not 1 <= count <= MAX_BATCH_RECORDS:
        raise Rejected(f"a batch holds from 1 to {MAX_BATCH_RECORDS:,} records; this one has {count:,}")
    if size_bytes > MAX_BATCH_BYTES:
        raise Rejected(f"a batch of {size_bytes:,} bytes before compression is over the limit of 8 MiB")


def _payload(envelope: Envelope, batch: bytes) -> bytes:
    body = body_of(batch)
    if crc32.iscsi(body) != envelope.checksum:
        raise Rejected("the batch fails its checksum")
    stored = body[envelope.options_bytes :]
    payload: bytes
    if envelope.codec == Codec.NONE:
        payload = bytes(stored)
    elif envelope.codec == Codec.LZ4_BLOCK:
        try:
            payload = lz4.block.decompress(stored, uncompressed_size=envelope.uncompressed_bytes)
        except lz4.block.LZ4BlockError:
            raise Rejected(f"the batch does not decompress within its {envelope.uncompressed_bytes:,} bytes") from None
    else:
        raise Rejected(f"the batch has codec {envelope.codec}, which this Quorumlog does not know")
    if len(payload) != envelope.uncompressed_bytes:
        raise Rejected(f"the batch states {envelope.uncompressed_bytes:,} bytes and holds {len(payload):,}")
    return payload
