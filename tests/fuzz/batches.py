"""A batch, as a leader checks it and as readers then decode it. An input is a byte of flags, and then the batch."""

from enum import IntFlag

import lz4.block
from fastcrc import crc32

from quorumlog.protocol.batch import (
    NO_OPTIONS,
    Codec,
    Envelope,
    Options,
    body_of,
    check_batch,
    options_of,
    pack_batch,
    read_batch,
    read_keys,
)
from quorumlog.protocol.columns import Columns
from quorumlog.protocol.errors import Rejected
from quorumlog.protocol.limits import MAX_BATCH_BYTES

from .words import MESSAGE_PACK

# A batch may state the largest size, and decompressing it holds two copies.
MAX_ALLOCATED_BYTES = 3 * MAX_BATCH_BYTES
WORDS = MESSAGE_PACK


class _Repair(IntFlag):
    CHECKSUM = 1
    SIZE = 2
    COMPRESS = 4


def seeds():
    for columns in (
        Columns((), [b"value" * 9], [5]),
        Columns([b"k", None], [None, b"value" * 9], [5, 4], [(("name", b"h"), ("é", None)), ()]),
    ):
        for options in (NO_OPTIONS, Options(1, 2, b"k", "source", 3)):
            envelope, body = pack_batch(columns, options)
            for repair in (0, _Repair.CHECKSUM, _Repair.CHECKSUM | _Repair.SIZE, ~_Repair(0)):
                yield bytes([repair]) + envelope.wrap(body)
    envelope, body = pack_batch(Columns((), [b"compressed" * 10] * 10, [5]))
    yield bytes([_Repair.CHECKSUM]) + envelope.wrap(body)


def parse(data):
    """Whatever the leader accepts, every reader can decode, to the stated number of records."""
    try:
        batch = _repaired(data[1:], data[0] if data else 0)
        envelope = Envelope.of(batch)
        options = check_batch(envelope, batch)
    except Rejected:
        return False
    records = list(read_batch(batch, "t", 0))
    assert [record.position for record in records] == list(range(envelope.first_position, envelope.end_position))
    assert [record.key for record in records] == list(read_keys(envelope, batch) or [None] * envelope.count)
    assert max(record.timestamp for record in records) == envelope.newest_ms
    assert options_of(envelope, batch) == options
    return True


def _repaired(batch, repair):
    envelope, body = Envelope.of(batch), bytes(body_of(batch))
    options, payload = body[: envelope.options_bytes], body[envelope.options_bytes :]
    if repair & _Repair.SIZE:
        envelope.uncompressed_bytes = len(payload)
    if repair & _Repair.COMPRESS:
        envelope.codec, payload = Codec.LZ4_BLOCK, lz4.block.compress(payload, store_size=False)
    if repair & _Repair.CHECKSUM:
        envelope.checksum = crc32.iscsi(options + payload)
    return envelope.wrap(options + payload)
