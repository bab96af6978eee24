"""A place in a partition, as a request names it."""

from contextlib import suppress
from datetime import datetime
from typing import Annotated

from msgspec import Meta

from quorumlog.protocol.checkpoint import CHECKPOINT_PATTERN
from quorumlog.protocol.places import Place, place_from_text

from .operation import bad_request

PlaceText = Annotated[
    str,
    Meta(
        description="A checkpoint, a position, earliest, latest, or an ISO 8601 time with its zone.",
        examples=["earliest", "latest", "0", "2026-03-01T09:30:00Z"],
        extra_json_schema={
            "anyOf": [{"pattern": f"^(earliest|latest|[0-9]{{1,18}}|{CHECKPOINT_PATTERN})$"}, {"format": "date-time"}]
        },
    ),
]


def parse_place(text: str, name: str) -> Place:
    with suppress(ValueError):
        # In a query, the + of a zone arrives as a space unless it was escaped.
        place = place_from_text(text.replace(" ", "+") if "T" in text else text)
        if not isinstance(place, datetime) or place.tzinfo is not None:
            return place
    expected = "a checkpoint, a position, earliest, latest or a time with its zone, such as 2026-03-01T09:30:00Z"
    raise bad_request(f"{name} must be {expected}, not {text!r:.100}")
