"""A place in a topic, as it is written on the command line."""

import re
from datetime import datetime
from typing import Literal

from typer import BadParameter

PLACE_METAVAR = "POSITION|earliest|latest|ISO-TIME"


def parse_place(text: str, flag: str) -> int | datetime | Literal["earliest", "latest"]:
    """A time without a zone is local."""
    if text == "earliest":
        return "earliest"
    if text == "latest":
        return "latest"
    if re.fullmatch(r"[0-9]{1,18}", text):
        return int(text)
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        expected = "a position, earliest, latest or a time such as 2026-03-01T09:30:00Z"
        raise BadParameter(f"expected {expected}, not {text!r}", param_hint=flag) from None
