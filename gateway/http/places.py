"""A place in a partition, as a request names it."""

import re
from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta

from .operation import bad_request

Place = int | datetime | Literal["earliest", "latest"]
PlaceText = Annotated[
    str,
    Meta(
        description="A position, earliest, latest, or an ISO 8601 time with its zone.",
        examples=["earliest", "latest", "0", "2026-03-01T09:30:00Z"],
        extra_json_schema={"anyOf": [{"pattern": "^(earliest|latest|[0-9]{1,18})$"}, {"format": "date-time"}]},
    ),
]


def parse_place(text: str, name: str) -> Place:
    if text == "earliest":
        return "earliest"
    if text == "latest":
        return "latest"
    if re.fullmatch(r"[0-9]{1,18}", text):
        return int(text)
    try:
        # In a query, the + of a zone arrives as a space unless it was escaped.
        time = datetime.fromisoformat(text.replace(" ", "+") if "T" in text else text)
        if time.tzinfo is not None:
            return time
    except ValueError:
        pass
    expected = "a position, earliest, latest or a time with its zone, such as 2026-03-01T09:30:00Z"
    raise bad_request(f"{name} must be {expected}, not {text!r:.100}")
