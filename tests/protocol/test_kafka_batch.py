"""Kafka's batches: what is accepted reads back whole, in either format, and nothing else is accepted."""

import random
import sys
import tracemalloc
from unittest.mock import patch

import lz4.frame
import pytest
from kafka.record.default_records import DefaultRecordBatch

from quorumlog import Record, Rejected
from quorumlog.protocol.batch import (
    NATIVE_FORMAT,
    Envelope,
    as_native,
    check_batch,
    check_kafka_batch,
    envelope_for,
    read_batch,
)
from quorumlog.protocol.columns import Columns
from quorumlog.protocol.kafka_batch import BadTimestamp, Corrupt, TooLarge, placed
from quorumlog.protocol.kafka_records import build_batch

from .kafka_batches import CODECS, TIME_MS, batch, bomb, raw_batch, record, varint


def stored(data):
    envelope = envelope_for(data)
    check_kafka_batch(envelope, envelope.wrap(data))
    envelope.first_position = 10
    return envelope, envelope.wrap(data)


@pytest.mark.parametrize("codec", CODECS)
def test_records_read_back_whole_as_stored_and_as_native(codec):
    records = record(0, None, b"k", [(b"h", None), ("é".encode(), b"")], 5) + record(1, b"v" * 70_000, delta_ms=-5)
    envelope, kept = stored(raw_batch(records, 2, codec=codec))
    native = as_native(envelope, kept)
    expected = [
        Record("t", 0, 10, TIME_MS + 5, b"k", None, (("h", None), ("é", b""))),
        Record("t", 0, 11, TIME_MS - 5, None, b"v" * 70_000, ()),
    ]
    assert list(read_batch(kept, "t", 0)) == list(read_batch(native, "t", 0)) == expected
    assert (envelope.newest_ms, envelope.uncompressed_bytes) == (TIME_MS + 5, len(records))
    assert Envelope.of(native).payload_format == NATIVE_FORMAT
    check_batch(Envelope.of(native), native)


@pytest.mark.parametrize(
    "columns",
    [Columns((), [b"a", None], [7]), Columns([b"", None], [b"", b"b"], [2**63 - 1, 0], [(), (("h", None),)])],
)
def test_another_library_reads_a_native_batch_as_kafkas(columns):
    parsed = DefaultRecordBatch(b"".join(placed(build_batch(columns), 40)))
    assert parsed.validate_crc()
    found = [Record("t", 0, r.offset, r.timestamp, r.key, r.value, tuple(r.headers)) for r in parsed]
    assert found == list(columns.records("t", 0, 40))


ONE = record(0, b"a")
WRONG = {
    "empty": (b"", Rejected),
    "cut short": (batch(b"a")[:-1], Rejected),
    "two batches": (batch(b"a") * 2, Rejected),
    "flipped bit": (batch(b"a")[:-1] + b"\1", Corrupt),
    "no records": (raw_batch(b"", 0), Rejected),
    "too few records": (raw_batch(ONE, 2), Rejected),
    "too many records": (raw_batch(ONE + record(1, b"b"), 1), Rejected),
    "offsets with a gap": (raw_batch(ONE + record(2, b"b"), 2), Rejected),
    "last offset": (raw_batch(ONE, 1, last=4), Rejected),
    "absurd length": (raw_batch(varint(20) + b"\0\0\0" + varint(2**63 - 1) + bytes(7), 1), Rejected),
    "header name not UTF-8": (raw_batch(record(0, b"a", headers=[(b"\xff", b"")]), 1), Rejected),
    "header without a name": (raw_batch(record(0, b"a", headers=[(None, b"")]), 1), Rejected),
    "transactional": (batch(b"a", attributes=0x10), Rejected),
    "control": (batch(b"a", attributes=0x20), Rejected),
    "unknown codec": (batch(b"a", attributes=5), Rejected),
    "negative sequence": (batch(b"a", producer=(1, 0, -1)), Rejected),
    "linked lz4 blocks": (raw_batch(lz4.frame.compress(record(0, bytes(70_000))), 1, attributes=3), Rejected),
    "broker's time": (batch(b"a", attributes=0x08), BadTimestamp),
    "no time": (batch(b"a", time_ms=-1), BadTimestamp),
    "too many for a batch": (raw_batch(ONE, 65_537), TooLarge),
} | {f"not {codec}": (batch(b"abc", attributes=n), Rejected) for codec, (n, _) in CODECS.items() if n}


@pytest.mark.parametrize("name", WRONG)
def test_wrong_batch_is_rejected(name):
    data, error = WRONG[name]
    with pytest.raises(Rejected) as raised:
        stored(data)
    assert type(raised.value) is error


def padded(number, size):
    short = varint(number)
    return bytes(byte | 0x80 for byte in short).ljust(size - 1, b"\x80") + b"\0"


# Attributes, time, offset, key, value, and one header.
FIELDS = [b"\0", varint(0), varint(0), varint(-1), varint(1), b"v", varint(1), varint(1), b"h", varint(-1)]
LONG_FIELDS = [(0, b"\x80\0"), (2, padded(0, 6)), (3, padded(-1, 6)), (3, varint(-(2**32))), (4, padded(1, 6))]
LONG_FIELDS += [(6, padded(1, 6)), (7, padded(1, 10)), (9, padded(-1, 6))]


@pytest.mark.parametrize(("place", "field"), [*LONG_FIELDS, (None, None)])
def test_number_that_javas_reader_would_fail_on_is_rejected(place, field):
    body = b"".join(FIELDS)
    stored(raw_batch(varint(len(body)) + body, 1))
    body = b"".join(field if n == place else it for n, it in enumerate(FIELDS))
    with pytest.raises(Rejected, match="shortest form"):
        stored(raw_batch((varint(len(body)) if field else padded(len(body), 6)) + body, 1))


@pytest.mark.parametrize("codec", CODECS)
def test_bomb_is_too_large(codec):
    with pytest.raises(TooLarge, match="8 MiB"):
        stored(bomb(codec))


@pytest.mark.parametrize("codec", ["none", "lz4"])
def test_fault_is_found_however_far_into_the_batch(codec):
    records = b"".join(record(n, b"a") for n in range(999))
    assert stored(raw_batch(records + record(999, b"a", delta_ms=9), 1000, codec=codec))[0].newest_ms == TIME_MS + 9
    for wrong, count in ((record(5, b"a"), 1000), (record(999, b"a") + b"\0", 1000), (b"", 1000), (b"", 256)):
        with pytest.raises(Rejected):
            stored(raw_batch(records + wrong, count, codec=codec))


def test_check_runs_no_python_for_each_record():
    data, steps = batch(*[b"value" * 20] * 20_000, codec="lz4"), []

    def trace(frame, event, argument):
        steps.append(event)
        return trace

    stored(data)
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        stored(data)
    finally:
        sys.settrace(before)
    assert 0 < len(steps) < 20_000 / 5


def test_limits_are_those_of_a_native_batch():
    stored(batch(bytes(4 << 20)))
    with pytest.raises(TooLarge, match="4 MiB"):
        stored(batch(bytes((4 << 20) + 1)))
    with pytest.raises(TooLarge, match="headers"):
        stored(raw_batch(varint(524_298) + b"\0\0\0\1\1" + varint(262_145) + b"\0\1" * 262_145, 1))


@pytest.mark.parametrize("stated_bytes", [None, 7])
def test_millions_of_headers_are_refused_before_they_are_parsed(stated_bytes):
    body = b"\0\0\4\1\1" + varint(3_000_000) + b"\0\1" * 3_000_000
    before = record(0, b"v" * 200, b"k", [(b"h", b"x")]) + record(1, None)
    data = raw_batch(before + varint(stated_bytes or len(body)) + body, 3, codec="zstd")
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge, match="headers"):
            stored(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_headers_just_past_the_threshold_are_counted_every_time():
    """A sample of these bytes would find too few lengths about every other time."""
    draw = random.Random(1)
    headers = b"".join(varint(size := draw.randrange(4)) + b"h" * size + b"\1" for _ in range(1000))
    body = b"\0\0\0\1\1" + varint(787_000) + headers * 787
    data = raw_batch(varint(len(body)) + body, 1)
    with patch("quorumlog.protocol.kafka_records._count_headers", side_effect=TooLarge("counted")):
        for _ in range(12):
            with pytest.raises(TooLarge, match="counted"):
                stored(data)


def test_batch_that_would_be_too_large_as_a_native_one_is_refused():
    def of_size(value_bytes):
        return batch(*[bytes(value_bytes)] * 256, *[bytes(32_700)] * 2, *[b""] * 20_000)

    stored(of_size(31_000))
    data = of_size(31_680)
    assert len(data) < 8 << 20
    with pytest.raises(TooLarge, match="8 MiB"):
        stored(data)


def test_large_batch_with_keys_nulls_and_headers_passes():
    fields = [(bytes(n * 20), b"k" * n, [(b"h", None)] * (n % 3)) for n in range(500)] + [(None, None, [])]
    records = b"".join(record(n, *it, delta_ms=n << 30) for n, it in enumerate(fields))
    assert stored(raw_batch(records, 501))[0].uncompressed_bytes > 2 << 20


def test_damaged_records_are_rejected_or_readable():
    draw, records = random.Random(1), record(0, b"value", b"key", [(b"h", b"x")]) + record(1, None)
    rejected = 0
    for _ in range(2000):
        damaged = bytearray(records[: draw.choice([99, draw.randrange(1, len(records))])])
        damaged[draw.randrange(len(damaged))] = draw.choice([0, 1, 0xFF, draw.randrange(256)])
        try:
            envelope, kept = stored(raw_batch(bytes(damaged), 2))
        except Rejected:
            rejected += 1
        else:
            assert [it.position for it in read_batch(as_native(envelope, kept), "t", 0)] == [10, 11]
    assert 1000 < rejected < 2000
