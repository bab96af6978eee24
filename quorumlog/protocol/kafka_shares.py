"""Parses what Kafka's consumers exchange through their group: subscriptions (our offers) and assignments (our shares).

The coordinator sees an assignment only as opaque data, so it lets a Kafka member commit for any partition.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

KAFKA_CONSUMER = "consumer"  # the kind of its group

_UINT16, _UINT32 = struct.Struct(">H"), struct.Struct(">I")
_NULL = b"\xff\xff\xff\xff"
_MALFORMED = struct.error, UnicodeDecodeError  # a member can send anything

_Held = tuple[str, tuple[int, ...]]  # a topic's name, and numbers of its partitions


class _FieldReader:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def number(self, kind: struct.Struct) -> int:
        return int.from_bytes(self.take(kind.size))

    def take(self, size_bytes: int) -> bytes:
        start, self._at = self._at, self._at + size_bytes
        if self._at > len(self._data):
            raise struct.error("the data ends early")
        return self._data[start : self._at]

    def rest(self) -> bytes:
        return self._data[self._at :]

    def name(self) -> str:
        return self.take(self.number(_UINT16)).decode()

    def held(self) -> Iterator[_Held]:
        for _ in range(self.number(_UINT32)):
            name, count = self.name(), self.number(_UINT32)
            yield name, struct.unpack(f">{count}i", self.take(4 * count))


def assigned_partitions(data: bytes) -> Iterator[tuple[str, int]]:
    """The topic names and partition numbers in an assignment. Stops silently at the first malformed field."""
    with suppress(*_MALFORMED):
        (reader := _FieldReader(data)).number(_UINT16)
        yield from ((name, number) for name, numbers in reader.held() for number in numbers)


def share_within(data: bytes, shows: Callable[[str], bool]) -> bytes:
    """A share with only the topics that `shows` allows, and without its assignor's own data, which may name others."""
    try:
        version = (reader := _FieldReader(data)).take(_UINT16.size)
        return version + _pack_held(it for it in reader.held() if shows(it[0])) + _NULL
    except _MALFORMED:
        return b""


def offer_within(data: bytes, shows: Callable[[str], bool], keep_user_data: bool) -> bytes:
    """The same for an offer. With `keep_user_data`, one that names no other topic is left as it is."""
    try:
        version = (reader := _FieldReader(data)).number(_UINT16)
        names = [reader.name() for _ in range(reader.number(_UINT32))]
        if (size := reader.take(_UINT32.size)) != _NULL:
            reader.take(int.from_bytes(size))
        owned = list(reader.held()) if version else []
    except _MALFORMED:
        return data if keep_user_data else b""
    if keep_user_data and all(map(shows, [*names, *(name for name, _ in owned)])):
        return data
    shown = _pack_list([_pack_name(name) for name in names if shows(name)])
    later_fields = _pack_held(it for it in owned if shows(it[0])) + reader.rest() if version else b""
    return _UINT16.pack(version) + shown + _NULL + later_fields


def _pack_held(held: Iterable[_Held]) -> bytes:
    return _pack_list([_pack_name(name) + struct.pack(f">I{len(it)}i", len(it), *it) for name, it in held])


def _pack_list(items: list[bytes]) -> bytes:
    return _UINT32.pack(len(items)) + b"".join(items)


def _pack_name(name: str) -> bytes:
    return _UINT16.pack(len(data := name.encode())) + data
