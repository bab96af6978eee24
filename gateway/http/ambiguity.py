"""Refuses a request that repeats a header, parameter or field. Picking one of the copies would ignore the other."""

import json
from collections import Counter

from starlette.datastructures import Headers

from .errors import ErrorCode, HttpRefusal

# Single-valued headers that the listener acts on. If one is repeated, a proxy might use another copy than we do.
_SINGLE_HEADERS = ("authorization", "host", "last-event-id", "origin", "sec-fetch-dest", "sec-fetch-site")


def check_headers(headers: Headers) -> None:
    for name in _SINGLE_HEADERS:
        if len(set(headers.getlist(name))) > 1:
            raise HttpRefusal(ErrorCode.BAD_REQUEST, f"the header {name} is given twice, with two values: give it once")
    if "transfer-encoding" in headers and "content-length" in headers:
        raise HttpRefusal(ErrorCode.BAD_REQUEST, "Transfer-Encoding and Content-Length both say where the body ends")


def check_fields(body: bytes) -> None:
    """For a body that msgspec has decoded, which keeps only the last of two fields with one name."""
    json.loads(body, object_pairs_hook=_check_object)


def _check_object(fields: list[tuple[str, object]]) -> None:
    if len(dict(fields)) < len(fields):
        [(name, _)] = Counter(name for name, _ in fields).most_common(1)
        raise HttpRefusal(ErrorCode.BAD_REQUEST, f"the field {name!r} is given twice in one object: give it once")
