"""Kafka batches built byte by byte, right or wrong, with none of the product's code."""

import gzip
import struct

import cramjam
import lz4.frame
from fastcrc import crc32

TIME_MS = 1_700_000_000_000


def _java_snappy(data):
    blocks = [bytes(cramjam.snappy.compress_raw(data[at : at + 32768])) for at in range(0, len(data), 32768)]
    return b"\x82SNAPPY\0" + struct.pack(">ii", 1, 1) + b"".join(struct.pack(">i", len(b)) + b for b in blocks)


CODECS = {
    "none": (0, bytes),
    "gzip": (1, lambda data: gzip.compress(data, 1)),
    "snappy": (2, cramjam.snappy.compress_raw),
    "java-snappy": (2, _java_snappy),
    "lz4": (3, lambda data: lz4.frame.compress(data, block_linked=False)),
    "zstd": (4, cramjam.zstd.compress),
}


def varint(number):
    rest, encoded = (number << 1) ^ (number >> 63), bytearray()
    while rest > 0x7F:
        encoded.append(rest & 0x7F | 0x80)
        rest >>= 7
    return bytes([*encoded, rest])


def _field(data):
    return varint(-1) if data is None else varint(len(data)) + data


def record(offset, value, key=None, headers=(), delta_ms=0):
    body = b"\0" + varint(delta_ms) + varint(offset) + _field(key) + _field(value) + varint(len(headers))
    body += b"".join(_field(name) + _field(data) for name, data in headers)
    return varint(len(body)) + body


def raw_batch(records, count, *, codec="none", attributes=0, producer=(-1, -1, -1), time_ms=TIME_MS, last=None):
    number, compress = CODECS[codec]
    last = count - 1 if last is None else last
    checked = struct.pack(">hiqqqhii", attributes | number, last, time_ms, time_ms, *producer, count)
    checked += bytes(compress(records))
    return struct.pack(">qiibI", 0, len(checked) + 9, -1, 2, crc32.iscsi(checked)) + checked


def batch(*values, **options):
    """`producer` is its id, epoch and sequence."""
    return raw_batch(b"".join(record(n, value) for n, value in enumerate(values)), len(values), **options)


def bomb(codec):
    return raw_batch(bytes(9 << 20), 1, codec=codec)
