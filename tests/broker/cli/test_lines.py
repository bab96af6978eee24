import codecs
import io

import pytest

from quorumlog.broker.cli.lines import BadLine, key_of, read_lines
from quorumlog.protocol.limits import MAX_RECORD_BYTES


def values(data, keep_blank=False):
    return [value for _, value in read_lines(io.BufferedReader(io.BytesIO(data)), keep_blank=keep_blank)]


@pytest.mark.parametrize("data", [b"a\nb\n", b"a\nb", b"a\r\nb\r\n", codecs.BOM_UTF8 + b"a\r\nb", b"\na\n \t\r\nb\n\n"])
def test_bom_line_endings_and_blank_lines_are_not_data(data):
    assert values(data) == [b"a", b"b"]


@pytest.mark.parametrize(
    "line", [b" a\t", b"a\rb", b"caf\xe9", b"\xff\xfe", b"\xff\xfe\x00\x01", b"a\x00b\x0b\x0c\x85"]
)
def test_all_other_bytes_are_kept(line):
    assert values(line + b"\n" + line + b"\n") == [line, line]


def test_blank_lines_are_kept_on_request():
    assert values(b"a\n\n \r\nb\n", keep_blank=True) == [b"a", b"", b" ", b"b"]
    assert values(codecs.BOM_UTF8, keep_blank=True) == []


def test_line_numbers_count_skipped_lines():
    assert list(read_lines(io.BufferedReader(io.BytesIO(b"\n\na\n")), keep_blank=False)) == [(3, b"a")]


def test_line_at_the_limit_passes_and_one_byte_more_does_not():
    largest = b"x" * MAX_RECORD_BYTES
    assert values(codecs.BOM_UTF8 + largest + b"\r\nb\n") == [largest, b"b"]
    with pytest.raises(BadLine, match="line 2 is over the limit of 4 MiB"):
        values(b"a\n" + largest + b"x\n")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["\ufeffa\r\nb\r\n", '{"a": 1}\n', "\ufeff\nlater\n", "\ufeff地震\n"])
def test_utf16_is_refused_by_name(text, encoding):
    with pytest.raises(BadLine, match="line 1 is UTF-16"):
        values(text.encode(encoding))


def test_lines_that_end_in_cr_alone_are_not_taken_for_one_record():
    with pytest.raises(BadLine, match="ends in CR alone"):
        values(b"a\rb\r")


@pytest.mark.parametrize(
    ("written", "key"),
    [('"é"', "é"), ('"\\u00e9"', "é"), ('""', ""), ("7", "7"), ("1.10", "1.10"), ("true", "true")],
)
def test_key_is_the_text_of_the_field(written, key):
    assert key_of(1, f'{{"a": {{"b": {written}}}, "c": NaN}}'.encode(), "a.b") == key.encode()


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (b'{"a": {}}', "has no field 'a.b'"),
        (b'{"a": "b"}', "has no field 'a.b'"),
        (b"[1]", "has no field 'a.b'"),
        (b'{"a": {"b": null}}', "has null in field 'a.b'"),
        (b'{"a": {"b": []}}', "has an array in field 'a.b'"),
        (b'{"a": {"b": 1}},', "is not JSON"),
        (b'{"a": {"b": "caf\xe9"}}', "is not UTF-8"),
        pytest.param(b"[" * 1_000_000, "is JSON that is nested too deeply", id="nested"),
    ],
)
def test_line_without_a_usable_key_is_named(line, fault):
    with pytest.raises(BadLine, match=f"line 9 {fault}"):
        key_of(9, line, "a.b")
