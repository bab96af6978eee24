"""`append --split-json`: a record for each JSON value, however it is laid out, or for each item of an array."""

import codecs
import json
import re
from collections.abc import Iterator
from itertools import chain

from quorumlog.protocol.limits import MIB

from .formats import JSON, check_text
from .lines import MAX_JSON_BYTES, BadLine, ByteSource, chunks_of, too_long

_BETWEEN_VALUES = re.compile(r"[ \t\r\n,\x1e\ufeff]*")
_STRING_OR_SPACE = re.compile(r'("(?:[^"\\]++|\\.)*+")|[ \t\r\n]+')
_REST_OF_NUMBER = re.compile(r"[-+.eE]*\Z")


def read_documents(stream: ByteSource) -> Iterator[tuple[int, bytes]]:
    """Each value's first line, and its bytes as written less the white space. Only one value is held at a time."""
    decode = codecs.getincrementaldecoder("utf-8")(errors="surrogateescape").decode
    text, number, in_array, tried, fresh = "", 1, False, 0, True
    for chunk in chain(chunks_of(stream), [b""]):
        ended = chunk == b""
        if chunk and fresh:
            check_text(chunk)
            fresh = False
        text += decode(chunk or b"", ended)
        if chunk and MIB < len(text) < min(2 * tried, MAX_JSON_BYTES):
            continue  # parsing a long value again at every chunk would take quadratic time
        start = 0
        while True:
            between = _BETWEEN_VALUES.match(text, start)
            assert between
            number += between[0].count("\n")
            if (start := between.end()) == len(text):
                break
            if text[start] == ("]" if in_array else "["):
                in_array, start = not in_array, start + 1
            elif (end := _end_of_value(text, start, number, ended)) is not None:
                yield number, _STRING_OR_SPACE.sub(r"\1", text[start:end]).encode(errors="surrogateescape")
                number += text.count("\n", start, end)
                start = end
            else:
                break
        text = text[start:]
        if (tried := len(text)) > MAX_JSON_BYTES:
            raise too_long(number, MAX_JSON_BYTES)
    if in_array:
        raise BadLine(number, "ends inside a JSON array, so the input was cut short")


def _end_of_value(text: str, start: int, number: int, ended: bool) -> int | None:
    """None if more of it may yet come."""
    try:
        _, end = JSON.raw_decode(text, start)
    except RecursionError:
        raise BadLine(number, "is JSON that is nested too deeply") from None
    except json.JSONDecodeError as error:
        # No token spans lines, and only a string is longer than a few characters.
        cut_short = error.msg.startswith("Unterminated") or len(text) - error.pos < len(r"\ud83d\ude00") + 1
        if ended or not cut_short or "\n" in text[error.pos :]:
            raise BadLine(number + text.count("\n", start, error.pos), f"is not JSON ({error.msg})") from None
        return None
    return None if not ended and text[end - 1].isdigit() and _REST_OF_NUMBER.match(text, end) else end
