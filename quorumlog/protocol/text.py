"""Shows users' text to a person, so that a terminal prints all of it and obeys none of it."""

import re

# Control codes, marks that hide text or turn its direction, and halves of surrogate pairs. Tab and LF are not here.
_CONTROLS = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ud800-\udfff\ufeff"
_IN_LINES = re.compile(f"[{_CONTROLS}]")
_IN_ONE_LINE = re.compile(f"[\t\n{_CONTROLS}]")


def printable(text: str) -> str:
    """One line, with Python's escapes for line breaks and other control characters."""
    return _IN_ONE_LINE.sub(_escape, text)


def printable_lines(text: str) -> str:
    """Like `printable`, but tabs and line feeds stay."""
    return _IN_LINES.sub(_escape, text)


def printable_json(text: str) -> str:
    """The same JSON value. An encoder escapes only the first 32 of these characters."""
    return _IN_LINES.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _escape(found: re.Match[str]) -> str:
    return ascii(found[0])[1:-1]
