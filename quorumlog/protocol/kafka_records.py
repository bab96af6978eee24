"""The records inside a Kafka batch. Importing this needs the extra `kafka`. Every loop over records runs in C."""

import mmap
import struct
import zlib
from collections import deque
from itertools import count, repeat
from operator import attrgetter

import cramjam
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecord, DefaultRecordBatch, DefaultRecordBatchBuilder

from .columns import Columns, check_record_size, pack_columns, record_size
from .errors import Rejected
from .kafka_batch import (
    CODEC_MASK,
    KAFKA_HEADER_BYTES,
    MAGIC,
    BadTimestamp,
    KafkaHeader,
    TooLarge,
    check_header,
    plain_header,
)
from .limits import MAX_BATCH_BYTES, MAX_BATCH_HEADERS, MAX_RECORD_BYTES

_NONE, _GZIP, _SNAPPY, _LZ4, _ZSTD = range(5)
_GZIP_WINDOW = 16 + zlib.MAX_WBITS
# Java frames snappy in blocks, and librdkafka does not.
_SNAPPY_MAGIC = b"\x82SNAPPY\0"
_SNAPPY_HEADER_BYTES = 16
_SNAPPY_BLOCK = struct.Struct(">I")
_MAX_SNAPPY_BLOCKS = 8192
_LARGEST_BUILT_BYTES = 2**31 - 1

_KEY, _VALUE, _HEADERS, _OFFSET, _TIMESTAMP = map(attrgetter, ("key", "value", "headers", "offset", "timestamp"))
_TOO_LARGE = "the batch is over the limit of 8 MiB before compression: lower batch.size"


def check_records(data: memoryview, record_count: int) -> tuple[int, int]:
    """Raise Rejected unless every reader will be able to decode it. Gives its plain size and its newest timestamp."""
    header = check_header(data)
    if header.count != record_count:
        raise Rejected(f"the batch does not decode to its stated count of {record_count}")
    records, size_bytes = _parse(header, data)
    if list(map(_OFFSET, records)) != list(range(record_count)):
        raise Rejected("the offsets within the batch do not count up from 0")
    timestamps = list(map(_TIMESTAMP, records))
    if min(timestamps) < 0:
        raise BadTimestamp("a record has no timestamp, or one before 1970")
    if (headers := sum(map(len, map(_HEADERS, records)))) > MAX_BATCH_HEADERS:
        raise TooLarge(f"a batch with {headers:,} headers is over the limit of {MAX_BATCH_HEADERS:,}")
    if size_bytes > MAX_RECORD_BYTES:
        _check_large(_columns(records))
    return size_bytes, max(timestamps)


def read_records(data: memoryview) -> Columns:
    """Of a batch that `check_records` has passed."""
    return _columns(_parse(KafkaHeader.of(data), data)[0])


def build_batch(columns: Columns) -> bytearray:
    """An uncompressed Kafka batch of these records, from offset 0."""
    builder = DefaultRecordBatchBuilder(MAGIC, _NONE, 0, -1, -1, -1, _LARGEST_BUILT_BYTES)
    timestamps = columns.timestamps if len(columns.timestamps) > 1 else repeat(columns.timestamps[0])
    headers = map(list, columns.headers) if columns.headers else repeat([])
    deque(map(builder.append, count(), timestamps, columns.keys or repeat(None), columns.values, headers), maxlen=0)
    built: bytearray = builder.build()
    return built


def _check_large(columns: Columns) -> None:
    """It must fit the limits as a native batch too, since that is how it is read, backed up and restored."""
    try:
        check_record_size(max(map(record_size, columns.keys, columns.values, columns.headers or repeat(()))))
    except Rejected as error:
        raise TooLarge(str(error)) from None
    if len(pack_columns(columns)) > MAX_BATCH_BYTES:
        raise TooLarge(_TOO_LARGE)


def _columns(records: list[DefaultRecord]) -> Columns:
    headers = list(map(tuple, map(_HEADERS, records)))
    keys, values, timestamps = (list(map(field, records)) for field in (_KEY, _VALUE, _TIMESTAMP))
    return Columns(keys, values, timestamps, headers if any(headers) else ())


def _parse(header: KafkaHeader, data: memoryview) -> tuple[list[DefaultRecord], int]:
    """The parser would decompress without a limit, so it is given the records plain."""
    records = _decompress(header.attributes & CODEC_MASK, data[KAFKA_HEADER_BYTES:])
    if len(records) > MAX_BATCH_BYTES:
        raise TooLarge(_TOO_LARGE)
    try:
        return list(DefaultRecordBatch(plain_header(header, len(records)) + records)), len(records)
    except (CorruptRecordException, ValueError, OverflowError, MemoryError):  # the last two for an absurd length
        raise Rejected(f"the batch does not decode to its stated count of {header.count}") from None


def _decompress(codec: int, stored: memoryview) -> bytes | memoryview:
    """No further than one byte past the limit."""
    if codec == _NONE:
        return stored
    if codec > _ZSTD:
        raise Rejected(f"the batch has codec {codec}, which Kafka does not have")
    try:
        if codec == _GZIP:
            return _gunzip(stored)
        space = memoryview(
            mmap.mmap(-1, MAX_BATCH_BYTES + 1, mmap.MAP_PRIVATE)
        )  # a page costs nothing until it is used
        if codec == _SNAPPY:
            return space[: _unsnappy(stored, space)]
        return space[: (cramjam.lz4 if codec == _LZ4 else cramjam.zstd).decompress_into(stored, space)]
    except (cramjam.DecompressionError, zlib.error, struct.error) as error:
        if "failed to write whole buffer" in str(error):
            raise TooLarge(_TOO_LARGE) from None
        raise Rejected(f"the batch does not decompress: {error}") from None


def _gunzip(stored: memoryview) -> bytes:
    stream = zlib.decompressobj(_GZIP_WINDOW)
    records = stream.decompress(stored, MAX_BATCH_BYTES + 1)
    if len(records) <= MAX_BATCH_BYTES and (not stream.eof or stream.unused_data):
        raise Rejected("the batch does not decompress: it is not one whole gzip stream")
    return records


def _unsnappy(stored: memoryview, space: memoryview) -> int:
    def expand(block: memoryview, filled: int) -> int:
        if cramjam.snappy.decompress_raw_len(block) > len(space) - filled:
            raise TooLarge(_TOO_LARGE)
        return filled + int(cramjam.snappy.decompress_raw_into(block, space[filled:]))

    if stored[: len(_SNAPPY_MAGIC)] != _SNAPPY_MAGIC:
        return expand(stored, 0)
    offset, filled = _SNAPPY_HEADER_BYTES, 0
    for _ in range(_MAX_SNAPPY_BLOCKS):
        start = offset + _SNAPPY_BLOCK.size
        offset = start + _SNAPPY_BLOCK.unpack_from(stored, offset)[0]
        filled = expand(stored[start:offset], filled)
        if offset == len(stored):
            return filled
    raise Rejected(f"the batch does not decompress: it has over {_MAX_SNAPPY_BLOCKS:,} snappy blocks")
