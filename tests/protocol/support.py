"""Batches as a client makes them, and as a broken one might."""

import lz4.block
import msgpack
from fastcrc import crc32
from hypothesis import settings
from msgspec.structs import replace

from quorumlog.protocol.batch import Codec, Envelope, check_batch, pack_batch

repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def batch_of(columns, **fields):
    envelope, body = pack_batch(columns)
    return replace(envelope, **fields).wrap(body)


def payload_of(keys=(), values=(b"a",), timestamps=(5,), counts=(), names=(), data=()):
    return msgpack.packb((keys, values, timestamps, counts, names, data))


def forge(payload, *, compress=False, options=b"", **fields):
    """A batch with a true checksum around any payload. By default it claims one record at time 5."""
    body = options + (lz4.block.compress(payload, store_size=False) if compress else payload)
    envelope = Envelope(
        codec=Codec.LZ4_BLOCK if compress else Codec.NONE,
        newest_ms=5,
        count=1,
        uncompressed_bytes=len(payload),
        options_bytes=len(options),
        checksum=crc32.iscsi(body),
    )
    return replace(envelope, **fields).wrap(body)


def check(batch):
    check_batch(Envelope.of(batch), batch)
