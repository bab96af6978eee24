"""Bytes that parsers stumble on. Much of the parsing is in C, where coverage cannot lead a fuzzer to them."""

from tests.protocol.kafka_batches import varint

SEPARATOR = b"\xc1\xc1"  # between the bodies of frames: MessagePack has no use for this byte

# It claims much and holds little, nests without end, is not UTF-8, or is at the edge of its range.
MESSAGE_PACK = [
    *(bytes([marker]) + b"\xff" * 4 for marker in b"\xc6\xc9\xdb\xdd\xdf"),
    b"\xdd\x01\x00\x00\x00",
    b"\xdc\x10\x00" * 2000,
    b"\x91" * 5000,
    b"\x81\xa1k" * 2000,
    b"\xa1\xff",
    b"\xcf" + b"\xff" * 8,
    b"\xd3\x80" + bytes(7),
    b"\xcb" + b"\xff" * 8,
    b"\xd7\xff" + b"\xff" * 8,
]

# Lengths and counts that are negative, huge or endless.
KAFKA = [
    *(varint(number) for number in (-1, -2, 2**27, 2**31 - 1, -(2**31), 2**63 - 1, -(2**63))),
    b"\xff" * 11,
    b"\x7f\xff",
    b"\x7f\xff\xff\xff",
    b"\x80\x00\x00\x00",
    b"\xff\xff\xff\xff\x07",
]
