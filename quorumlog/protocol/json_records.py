"""A record as JSON. Bytes that are UTF-8 go as text, and any others under the field's name with `_base64`."""

from msgspec import UNSET, Struct, UnsetType

from .records import Record

Text = str | UnsetType | None
Base64 = bytes | UnsetType


class JsonHeader(Struct, forbid_unknown_fields=True, gc=False):
    """A header. It has `value` or `value_base64`, never both."""

    name: str
    value: Text = UNSET
    value_base64: Base64 = UNSET


class JsonRecord(Struct, kw_only=True, gc=False):
    """A record in the log. It has one of `key` and `key_base64`, and one of `value` and `value_base64`."""

    partition: int
    position: int
    timestamp: int
    key: Text = UNSET
    key_base64: Base64 = UNSET
    value: Text = UNSET
    value_base64: Base64 = UNSET
    headers: list[JsonHeader]


def json_record(record: Record) -> JsonRecord:
    """For `msgspec.json` to encode."""
    key, key_base64 = _text_or_base64(record.key)
    value, value_base64 = _text_or_base64(record.value)
    return JsonRecord(
        partition=record.partition,
        position=record.position,
        timestamp=record.timestamp,
        key=key,
        key_base64=key_base64,
        value=value,
        value_base64=value_base64,
        headers=json_headers(record),
    )


def json_headers(record: Record) -> list[JsonHeader]:
    return [JsonHeader(name, *_text_or_base64(data)) for name, data in record.headers]


def bytes_of(field: str, text: Text, base64: Base64) -> bytes | None:
    """The way back. A field that is left out is null."""
    if base64 is UNSET:
        return text.encode() if isinstance(text, str) else None
    if text is not UNSET:
        raise ValueError(f"{field} and {field}_base64 are both given: leave one out")
    return base64


def _text_or_base64(data: bytes | None) -> tuple[Text, Base64]:
    if data is None:
        return None, UNSET
    try:
        return data.decode(), UNSET
    except UnicodeDecodeError:
        return UNSET, data
