"""A batch that passes the check can be decoded by every reader. Any other is Rejected, with the reason."""

import tracemalloc

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quorumlog import Rejected
from quorumlog.protocol.batch import HEADER_BYTES, MERGED_FLAG, Kind, read_batch
from quorumlog.protocol.columns import Columns
from quorumlog.protocol.limits import MAX_BATCH_BYTES, MAX_BATCH_HEADERS, MAX_BATCH_RECORDS, MAX_RECORD_BYTES, MIB

from .support import batch_of, check, forge, payload_of, repeatable

GOOD = payload_of()
FULL = payload_of([b"k", None], [b"a", bytes(600)], [5, 4], [1, 0], ["name"], [b"h"])


def rejection(batch):
    with pytest.raises(Rejected) as raised:
        check(batch)
    return str(raised.value)


def test_forged_batch_passes_when_nothing_is_wrong():
    for batch in (forge(GOOD), forge(GOOD, flags=MERGED_FLAG), forge(FULL, count=2, compress=True)):
        check(batch)
        assert next(iter(read_batch(batch, "t", 0))).value == b"a"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"version": 2}, "format version 2; this Quorumlog reads version 1"),
        *[({"kind": kind}, "cannot be appended") for kind in (*Kind, 99) if kind != Kind.RECORDS],
        ({"payload_format": 1}, "cannot be appended"),
        ({"codec": 2}, "codec 2"),
        ({"flags": 2}, "upgrade"),
        ({"options_bytes": 1}, f"holds {len(GOOD) - 1}"),
        ({"options_bytes": 2**32 - 1}, "options take"),
        ({"checksum": 0}, "checksum"),
        ({"count": 0}, "from 1 to 65,536 records"),
        ({"count": 2}, "stated count of 2"),
        ({"count": MAX_BATCH_RECORDS + 1}, "from 1 to 65,536 records"),
        ({"newest_ms": 6}, "newest"),
        ({"uncompressed_bytes": len(GOOD) - 1}, "longer than its stated size"),
        ({"uncompressed_bytes": len(GOOD) + 1}, f"holds {len(GOOD)}"),
        ({"uncompressed_bytes": MAX_BATCH_BYTES + 1}, "limit of 8 MiB"),
    ],
    ids=str,
)
def test_wrong_header_is_rejected(fields, words):
    assert words in rejection(forge(GOOD, **fields))


@pytest.mark.parametrize(
    "columns",
    [
        {"keys": [b"a", b"b"]},
        {"keys": ["text"]},
        {"keys": None},
        {"values": []},
        {"values": b"a"},
        *[{"values": [value]} for value in ("text", 1, 1.5, True, [], {}, msgpack.ExtType(1, b""))],
        {"timestamps": []},
        {"timestamps": [5, 5]},
        *[{"timestamps": [timestamp]} for timestamp in (5.0, "5", None, msgpack.Timestamp(5))],
        {"counts": [0, 0]},
        {"counts": [1]},
        {"counts": [2**64 - 1]},
        {"names": ["a"], "data": [None]},
        {"counts": [1], "names": ["a"]},
        {"counts": [True], "names": ["a"], "data": [None]},
        {"counts": [1], "names": [b"a"], "data": [None]},
        {"counts": [1], "names": ["a"], "data": ["text"]},
    ],
    ids=str,
)
def test_column_of_the_wrong_type_or_length_is_rejected(columns):
    assert "stated count" in rejection(forge(payload_of(**columns)))


@pytest.mark.parametrize("columns", [{"timestamps": [5, -1]}, {"counts": [-1, 1]}], ids=str)
def test_negative_number_is_rejected(columns):
    assert ">= 0" in rejection(forge(payload_of(values=[b"a", b"b"], **columns), count=2))


@pytest.mark.parametrize(
    "payload",
    [b"", b"\x95" + GOOD[1:-1], b"\x97" + GOOD[1:] + b"\x90", GOOD + b"\x90", FULL.replace(b"name", b"\xffame")],
    ids=["empty", "five arrays", "seven arrays", "trailing bytes", "name is not UTF-8"],
)
def test_malformed_payload_is_rejected(payload):
    assert "does not decode" in rejection(forge(payload))


@pytest.mark.parametrize("compress", [False, True])
def test_largest_options_pass_and_leave_the_records_readable(compress):
    most = 2**63 - 1
    numbers = dict.fromkeys(["expected_position", "expected_version", "sequence"], most)
    options = msgpack.packb({**numbers, "key": bytes(64 * 1024), "source": "\U0001f30d" * 255})
    batch = forge(FULL, count=2, compress=compress, options=options)
    check(batch)
    assert [record.key for record in read_batch(batch, "t", 0)] == [b"k", None]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"expected_mood": 1}, "unknown field `expected_mood`"),
        ({"expected_position": -1}, ">= 0"),
        ({"expected_position": 2**63}, "expected_position"),
        ({"expected_position": "1"}, "expected_position"),
        ({"expected_position": True}, "expected_position"),
        ({"expected_version": 1}, "go together"),
        ({"key": b"k"}, "go together"),
        ({"expected_version": -1, "key": b"k"}, ">= 0"),
        ({"expected_version": 1, "key": "text"}, "key"),
        ({"expected_version": 1, "key": bytes(64 * 1024 + 1)}, "<= 65536"),
        ({"expected_version": 1, "key": bytes(70_000)}, "options take"),
        ({"source": ""}, "source"),
        ({"source": "s" * 256}, "<= 255"),
        ({"source": "s", "sequence": -1}, ">= 0"),
        ({"source": "s", "sequence": None}, "sequence"),
        ([1], "cannot use"),
        (None, "cannot use"),
    ],
    ids=lambda each: str(each)[:50],
)
def test_wrong_options_are_rejected(options, words):
    assert words in rejection(forge(GOOD, options=msgpack.packb(options)))


@pytest.mark.parametrize(
    "options",
    [b"\x81", b"\x80\x80", b"\x81\xa6source\xa1\xff", b"\x81\xa1\xff\x01", b"\x91" * 60_000, b"\xdf\xff\xff\xff\xff"],
    ids=["cut", "two maps", "source is not UTF-8", "name is not UTF-8", "nested arrays", "endless map"],
)
def test_malformed_options_are_rejected(options):
    assert "cannot use" in rejection(forge(GOOD, options=options))


def test_checksum_covers_the_options():
    batch = forge(GOOD, options=msgpack.packb({"expected_position": 6}))
    assert "checksum" in rejection(batch.replace(b"position\x06", b"position\x07"))


@pytest.mark.parametrize("compress", [False, True])
def test_every_cut_and_every_changed_payload_byte_is_rejected(compress):
    batch = forge(FULL, count=2, compress=compress)
    for at in range(len(batch)):
        assert ("header" if at < HEADER_BYTES else "checksum") in rejection(batch[:at])
    for at in range(HEADER_BYTES, len(batch)):
        assert "checksum" in rejection(batch[:at] + bytes([batch[at] ^ 1]) + batch[at + 1 :])


def test_batch_that_decompresses_past_its_stated_size_is_rejected():
    payload = payload_of(values=[bytes(3 * MIB)] * 3)
    assert "limit of 8 MiB" in rejection(forge(payload, count=3, compress=True))
    assert "does not decompress" in rejection(forge(payload, count=3, compress=True, uncompressed_bytes=8 * MIB))


@pytest.mark.parametrize(
    "payload",
    [
        b"\xdd\x00\x01\x00\x00" * 1000,
        b"\xdd\xff\xff\xff\xff",
        (b"\xdd\x00\x01\x00\x00" + b"\xc7\x00\x01" * 65_536) * 6,
        (b"\xdd\x00\x01\x00\x00" + b"\x80" * 65_536) * 6,
    ],
    ids=["nested arrays", "endless array", "extensions", "maps"],
)
def test_payload_is_rejected_before_what_it_claims_is_built(payload):
    batch = forge(b"\x96" + payload)
    tracemalloc.start()
    try:
        assert "does not decode" in rejection(batch)
        assert tracemalloc.get_traced_memory()[1] < 4 * MIB
    finally:
        tracemalloc.stop()


def test_record_limit_counts_key_value_and_headers():
    def batch(value_bytes):
        return batch_of(Columns([b"k"], [bytes(value_bytes)], [5], [(("é", b"h"),)]))

    check(batch(MAX_RECORD_BYTES - 4))
    assert "limit of 4 MiB" in rejection(batch(MAX_RECORD_BYTES - 3))


def test_most_records_and_headers_fit_and_more_are_rejected():
    check(batch_of(Columns((), [None] * MAX_BATCH_RECORDS, [5], [(("", None),) * 4] * MAX_BATCH_RECORDS)))
    over = MAX_BATCH_HEADERS + 1
    assert str(MAX_BATCH_HEADERS) in rejection(forge(payload_of(counts=[over], names=[""] * over, data=[None] * over)))


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        (Columns((), [], [5]), "from 1 to 65,536"),
        (Columns((), [None] * (MAX_BATCH_RECORDS + 1), [5]), "from 1 to 65,536"),
        (Columns((), [bytes(MAX_RECORD_BYTES)] * 2, [5]), "limit of 8 MiB"),
        (Columns((), [None], [5], [(("", None),) * (MAX_BATCH_HEADERS + 1)]), "limit of 262,144"),
    ],
)
def test_packing_refuses_a_batch_over_the_limits(columns, words):
    with pytest.raises(Rejected, match=words):
        batch_of(columns)


@repeatable
@given(st.integers(0, 40), st.integers(0, 3), st.binary(max_size=4), st.booleans())
def test_damage_under_a_true_checksum_is_rejected_or_readable(at, removed, added, compress):
    payload = payload_of([b"k", None], [b"a", b"value"], [5, 4], [1, 0], ["name"], [b"h"])
    batch = forge(payload[:at] + added + payload[at + removed :], count=2, compress=compress)
    try:
        check(batch)
    except Rejected:
        return
    assert len(list(read_batch(batch, "t", 0))) == 2
