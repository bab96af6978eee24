"""Turns the input of `append` into values and keys."""

import codecs
import json
import re
from collections.abc import Iterator
from io import BufferedReader

from ...protocol.errors import QuorumlogError
from ...protocol.limits import MAX_RECORD_BYTES

_MAX_LINE_BYTES = len(codecs.BOM_UTF8) + MAX_RECORD_BYTES + len(b"\r\n")
# Values may be binary, so a byte order mark alone proves nothing: look for ASCII characters two bytes wide.
_UTF16 = re.compile(
    rb"\xff\xfe([^\n].)*?[\t-~]\0 | \xfe\xff(.[^\n])*?\0[\t-~] | \0?([\t-~]\0){4}[\t-~]",
    re.DOTALL | re.VERBOSE,
)
# Numbers stay as they were written, so that a key of 1.10 is not 1.1.
_decode_json = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode


class BadLine(QuorumlogError):
    def __init__(self, number: int, fault: str) -> None:
        super().__init__(f"line {number} {fault}")


def read_lines(stream: BufferedReader, *, keep_blank: bool) -> Iterator[tuple[int, bytes]]:
    """Each line's number and its bytes, less the line ending, as soon as the line is whole."""
    # Splitting UTF-16, or lines that end in CR, at LF would make wrong records without a sound.
    if _UTF16.match(stream.peek()):
        raise BadLine(1, "is UTF-16: save the input as UTF-8, or pipe it through `iconv -f UTF-16 -t UTF-8`")
    for number, line in enumerate(iter(lambda: stream.readline(_MAX_LINE_BYTES), b""), start=1):
        if number == 1:
            if b"\r" in line and not line.endswith(b"\n"):
                raise BadLine(1, r"ends in CR alone: save the input with LF, or pipe it through `tr '\r' '\n'`")
            line = line.removeprefix(codecs.BOM_UTF8)
        value = line[:-1].removesuffix(b"\r") if line.endswith(b"\n") else line
        if len(value) > MAX_RECORD_BYTES:
            raise BadLine(number, f"is over the limit of 4 MiB ({MAX_RECORD_BYTES:,} bytes) for a record")
        if value.strip() or (keep_blank and line):
            yield number, value


def key_of(number: int, line: bytes, field: str) -> bytes:
    """The value at the dotted path `field` of a line of JSON: a string's text, or a number or boolean as written."""
    try:
        value = _decode_json(line.decode())
    except UnicodeDecodeError:
        raise BadLine(number, "is not UTF-8, as JSON must be: save the input as UTF-8") from None
    except json.JSONDecodeError as error:
        fault = f"is not JSON ({error.msg}: column {error.colno}), and --key-field needs one JSON object on each line"
        raise BadLine(number, fault) from None
    except RecursionError:
        raise BadLine(number, "is JSON that is nested too deeply to find a key in") from None
    for name in field.split("."):
        if not isinstance(value, dict) or name not in value:
            raise BadLine(number, f"has no field {field!r} to take the key from")
        value = value[name]
    if isinstance(value, bool):
        value = json.dumps(value)
    if not isinstance(value, str):
        found = "null" if value is None else "an array" if isinstance(value, list) else "an object"
        raise BadLine(number, f"has {found} in field {field!r}, and a key must be a string, a number or a boolean")
    return value.encode(errors="surrogatepass")
