"""Turns the input of `append` into lines, and a line into a key or a whole record."""

import codecs
import json
from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Protocol

import msgspec
from msgspec import UNSET, Meta, Struct

from quorumlog.protocol.errors import QuorumlogError
from quorumlog.protocol.json_records import Base64, JsonHeader, Text, bytes_of
from quorumlog.protocol.limits import MAX_BATCH_HEADERS, MAX_RECORD_BYTES, MIB
from quorumlog.protocol.records import Headers

from .formats import JSON, check_lines, check_long_line, check_text

MAX_JSON_BYTES = 8 * MAX_RECORD_BYTES  # an escape takes up to six bytes for one

_CHUNK_BYTES = 256 * 1024
_SLACK_BYTES = len(codecs.BOM_UTF8 + b"\r")

Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class ByteSource(Protocol):
    def read(self, size: int, /) -> bytes | None:
        """Empty at the end, and None after a pause."""


class BadLine(QuorumlogError):
    def __init__(self, number: int, fault: str) -> None:
        super().__init__(f"line {number} {fault}")


class _Printed(Struct, forbid_unknown_fields=True, gc=False):
    """A `JsonRecord` in which only the value is required."""

    partition: Number | None = None
    position: Number | None = None
    timestamp: Number | None = None
    key: Text = UNSET
    key_base64: Base64 = UNSET
    value: Text = UNSET
    value_base64: Base64 = UNSET
    headers: Annotated[list[JsonHeader], Meta(max_length=MAX_BATCH_HEADERS)] = []


_decode_printed = msgspec.json.Decoder(_Printed).decode


def chunks_of(stream: ByteSource) -> Iterator[bytes | None]:
    """None stands for a pause."""
    return iter(lambda: stream.read(_CHUNK_BYTES), b"")


def read_lines(
    stream: ByteSource, *, keep_blank: bool, checked: bool = True, max_bytes: int = MAX_RECORD_BYTES
) -> Iterator[tuple[int, bytes]]:
    """Each line's number and its bytes, less the line ending, as soon as the line is whole."""
    chunks = chunks_of(stream)
    head = _checked_head(chunks, max_bytes) if checked else b""
    number, rest = 0, bytearray()
    for chunk in filter(None, chain([head], chunks)):
        rest += chunk
        if b"\n" in chunk:
            *lines, unfinished = bytes(rest if number else rest.removeprefix(codecs.BOM_UTF8)).split(b"\n")
            rest = bytearray(unfinished)
            for line in lines:
                number += 1
                if len(value := line.removesuffix(b"\r")) > max_bytes:
                    raise too_long(number, max_bytes)
                if keep_blank or value.strip():
                    yield number, value
        if len(rest) > max_bytes + _SLACK_BYTES:
            break
    value = bytes(rest if number else rest.removeprefix(codecs.BOM_UTF8))
    if len(value) > max_bytes:
        raise too_long(number + 1, max_bytes)
    if value.strip() or (keep_blank and value):
        yield number + 1, value


def _checked_head(chunks: Iterator[bytes | None], max_bytes: int) -> bytes:
    """As much of the input as it takes to see that it is lines."""
    head = bytearray()
    for chunk in chunks:
        head += chunk or b""
        too_much = len(head) > max_bytes + _SLACK_BYTES
        if chunk is None or b"\n" in chunk or too_much:
            check_text(bytes(head))
            if check_lines(bytes(head), ended=False, paused=chunk is None):
                return bytes(head)
            if too_much:
                check_long_line(bytes(head))
                return bytes(head)
    check_text(bytes(head))
    check_lines(bytes(head), ended=True, paused=False)
    return bytes(head)


def too_long(number: int, max_bytes: int) -> BadLine:
    return BadLine(number, f"is over the limit of {max_bytes // MIB} MiB ({max_bytes:,} bytes) for a record")


def record_of(number: int, line: bytes) -> tuple[int | None, int | None, bytes | None, bytes | None, Headers]:
    """The partition, timestamp, key, value and headers in a line that `read --json` printed."""
    try:
        it = _decode_printed(line)
        if it.value is UNSET and it.value_base64 is UNSET:
            raise ValueError("it has no value")
        key, value = bytes_of("key", it.key, it.key_base64), bytes_of("value", it.value, it.value_base64)
        headers = tuple((each.name, bytes_of("value", each.value, each.value_base64)) for each in it.headers)
    except (msgspec.DecodeError, ValueError) as error:
        fault = f"is not a record as `read --json` prints it ({error}); without --json, each line is a value"
        raise BadLine(number, fault) from None
    return it.partition, it.timestamp, key, value, headers


def key_of(number: int, line: bytes, field: str) -> bytes:
    """The value at the dotted path `field` of a line of JSON: a string's text, or a number or boolean as written."""
    try:
        document = JSON.decode(line.decode())
    except UnicodeDecodeError:
        raise BadLine(number, "is not UTF-8, as JSON must be: save the input as UTF-8") from None
    except json.JSONDecodeError as error:
        fault = f"is not JSON ({error.msg}: column {error.colno}), and --key-field needs one JSON object on each line"
        raise BadLine(number, fault) from None
    except RecursionError:
        raise BadLine(number, "is JSON that is nested too deeply to find a key in") from None
    if (value := _find(document, field)) is UNSET:
        raise BadLine(number, f"has no field {field!r} to take the key from")
    if isinstance(value, bool):
        value = json.dumps(value)
    if not isinstance(value, str):
        found = "null" if value is None else "an array" if isinstance(value, list) else "an object"
        raise BadLine(number, f"has {found} in field {field!r}, and a key must be a string, a number or a boolean")
    return value.encode(errors="surrogatepass")


def _find(value: object, path: str) -> object:
    """A name may have dots of its own. Shorter names are tried first."""
    if not isinstance(value, dict):
        return UNSET
    dot = -1
    while (dot := path.find(".", dot + 1)) >= 0:
        if (found := _find(value.get(path[:dot]), path[dot + 1 :])) is not UNSET:
            return found
    return value.get(path, UNSET)
