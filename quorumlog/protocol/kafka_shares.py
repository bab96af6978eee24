"""Which partitions a Kafka consumer holds. They are only in its share's data, so that it may commit for any."""

import struct
from collections.abc import Iterator
from contextlib import suppress

KAFKA_CONSUMER = "consumer"  # the kind of its group

_VERSION_AND_COUNT, _INT16, _INT32 = struct.Struct(">hI"), struct.Struct(">H"), struct.Struct(">I")


def assigned_partitions(data: bytes) -> Iterator[tuple[str, int]]:
    """Topics' names and partitions' numbers. A group's leader can send anything, so it ends where the sense does."""
    with suppress(struct.error, UnicodeDecodeError):
        at = _VERSION_AND_COUNT.size
        for _ in range(_VERSION_AND_COUNT.unpack_from(data)[1]):
            start = at + _INT16.size
            at = start + _INT16.unpack_from(data, at)[0]
            topic, [count] = data[start:at].decode(), _INT32.unpack_from(data, at)
            for number in struct.unpack_from(f">{count}i", data, at + _INT32.size):
                yield topic, number
            at += _INT32.size * (1 + count)
