"""A place in a topic, as it is written on the command line."""

from datetime import datetime

from typer import BadParameter

from quorumlog.protocol.places import Place, place_from_text

PLACE_METAVAR = "POSITION|earliest|latest|ISO-TIME"


def parse_place(text: str, flag: str) -> Place:
    """A time without a zone is local."""
    try:
        place = place_from_text(text)
        return place.astimezone() if isinstance(place, datetime) else place
    except (ValueError, OverflowError):
        expected = "a position, earliest, latest or a time such as 2026-03-01T09:30:00Z"
        raise BadParameter(f"expected {expected}, not {text!r}", param_hint=flag) from None
