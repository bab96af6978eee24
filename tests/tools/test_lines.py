import bz2
import codecs
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import pytest

from quorumlog.protocol.limits import MAX_RECORD_BYTES
from quorumlog.tools.ingest.formats import WrongFormat
from quorumlog.tools.ingest.lines import BadLine, key_of, read_lines, record_of


class Pipe:
    """Gives these chunks, of which None is a pause. A read after the last would wait for ever."""

    def __init__(self, *chunks):
        self._chunks = list(chunks)

    def read(self, _):
        return self._chunks.pop(0)


def bytewise(data):
    return Pipe(*(data[n : n + 1] for n in range(len(data) + 1)))


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, "a\n")
    return buffer.getvalue()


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
    with pytest.raises(WrongFormat, match="is UTF-16"):
        values(text.encode(encoding))


def test_lines_that_end_in_cr_alone_are_not_taken_for_one_record():
    with pytest.raises(WrongFormat, match="end in CR alone"):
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


@pytest.mark.parametrize("line", ['{"a.b.c": 7}', '{"a": {"b.c": 7}}', '{"a": 1, "a.b": {"c": 7}}'])
def test_name_of_a_field_may_have_dots(line):
    assert key_of(1, line.encode(), "a.b.c") == b"7"


def test_nested_field_outranks_a_name_with_dots():
    assert key_of(1, b'{"a.b": 1, "a": {"b": 2}}', "a.b") == b"2"


ROWS = [{"id": 1, "tags": ["a"]}, {"id": 2}]


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (gzip.compress(b"a\n", mtime=10), "gzip"),
        (bz2.compress(b"a\n"), "bzip2"),
        (lzma.compress(b"a\n"), "xz"),
        (zipped("a.jsonl"), "zip archive"),
        (zipped("[Content_Types].xml"), "spreadsheet"),
        (tarfile.TarInfo("a.jsonl").tobuf(), "tar archive"),
        ("a\n".encode("utf-32"), "UTF-32"),
        (json.dumps(ROWS).encode(), "JSON array"),
        (codecs.BOM_UTF8 + b"\r\n" + json.dumps(ROWS).encode() + b"\r\n\r\n", "JSON array"),
        (json.dumps(ROWS, indent=2).encode(), "JSON array"),
        (b'[{"id": 1},\n {"id": 2}]\n', "JSON array"),
        (b'[{"id": 1},\n {"id": 2},\n]\n', "JSON array"),
        (json.dumps(ROWS[0], indent=2).encode(), "spans several lines"),
        (b'{ "id": 1\n, "b": 2\n}\n', "spans several lines"),
        (b'{"type": "x", "features": [\n{"id": 1},\n{"id": 2}\n]}', "spans several lines"),
        (b'{"id": 1}{"id": 2}', "between its objects"),
        (b'{"id": 1},\n{"id": 2}\n', "between its objects"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_input_that_is_not_lines_is_refused_by_name_before_any_record(data, name):
    for stream in io.BytesIO(data), bytewise(data):
        with pytest.raises(WrongFormat, match=name):
            next(read_lines(stream, keep_blank=False))
    assert next(read_lines(io.BytesIO(data), keep_blank=False, checked=False))


def test_array_that_is_too_long_for_a_record_is_still_named():
    with pytest.raises(WrongFormat, match="JSON array"):
        values(b"[" + b'{"id": 1},' * 500_000 + b"{}]")


@pytest.mark.parametrize(
    "text",
    [
        b"[INFO] up\n[INFO] down",
        b"[2026-03-01 09:30] up",
        b"[    0.000000] Linux",
        b"[section]\nname = 1",
        b'[1, "a"]\n[2, "b"]',
        b'{"id": 1,\n{"id": 2}\n{"id": 3}',
        b"{{ name }}",
        b'{"id": 1}',
        b"BZh9 PAR1 PK",
    ],
)
def test_lines_that_only_begin_like_another_format_are_lines(text):
    assert values(text + b"\n") == text.split(b"\n")
    assert [line for _, line in read_lines(bytewise(text), keep_blank=False)] == text.split(b"\n")


@pytest.mark.parametrize("chunks", [[b'{"id": 1}\n'], [b"[INFO] up\n"], [b"[1]\n", None]])
def test_first_line_of_a_slow_pipe_does_not_wait_for_the_second(chunks):
    assert next(read_lines(Pipe(*chunks), keep_blank=False)) == (1, chunks[0].strip())


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (b'{"id": 1}', "unknown field `id`"),
        (b'{"key": "k"}', "it has no value"),
        (b'{"value": {"id": 1}}', "got `object`"),
        (b'{"value": "a", "value_base64": "YQ=="}', "both given"),
        (b'{"value_base64": "?"}', "base64"),
        (b'{"value": "a", "timestamp": -1}', "timestamp"),
        (b'{"value": "caf\xe9"}', "utf-8|unicode"),
    ],
)
def test_line_that_is_no_printed_record_is_named(line, fault):
    with pytest.raises(BadLine, match=f"(?i)line 9 is not a record as `read --json` prints it .*({fault})"):
        record_of(9, line)
