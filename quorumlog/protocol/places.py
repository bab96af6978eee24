"""A place in a partition as text, which the command line and HTTP share."""

import re
from datetime import datetime
from typing import Literal

from .checkpoint import CHECKPOINT_PATTERN, Checkpoint

Place = int | datetime | Checkpoint | Literal["earliest", "latest"]


def place_from_text(text: str) -> Place:
    """A time may lack its zone. Raises ValueError."""
    if text == "earliest":
        return "earliest"
    if text == "latest":
        return "latest"
    if re.fullmatch(CHECKPOINT_PATTERN, text):
        return Checkpoint(text)
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else datetime.fromisoformat(text)
