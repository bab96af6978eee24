"""The records that every system is given, and the check of what it gives back."""

import base64
import random
from collections.abc import Sequence
from functools import cache

from .errors import VerificationError

KIB = 1024
MIB = 1024 * KIB
RECORD_BYTES = 256

_POOL_BYTES = 16 * MIB  # more than any system puts in a batch, so that no compressor meets a record twice
_ACTIONS = (b"view", b"search", b"add", b"remove", b"checkout", b"pay", b"refund")


class Records:
    """An endless sequence of varied JSON objects of one size. It repeats after `period` records."""

    def __init__(self, size_bytes: int) -> None:
        rng = random.Random(size_bytes)
        self.size_bytes = size_bytes
        # Odd, so that a lost or repeated batch of a round size cannot line up with the repeat.
        self.period = _POOL_BYTES // size_bytes | 1
        self._pool = [_make_value(number, size_bytes, rng) for number in range(self.period)]

    def at(self, position: int) -> bytes:
        return self._pool[position % self.period]

    def slice(self, start: int, count: int) -> list[bytes]:
        start %= self.period
        values = self._pool[start : start + count]
        while len(values) < count:
            values += self._pool[: count - len(values)]
        return values


@cache
def records_of(size_bytes: int = RECORD_BYTES) -> Records:
    return Records(size_bytes)


def _make_value(number: int, size_bytes: int, rng: random.Random) -> bytes:
    fields = (number, rng.getrandbits(32), rng.choice(_ACTIONS), rng.getrandbits(17))
    head = b'{"id":%d,"user":"%08x","action":"%s","cents":%d,"trace":"' % fields
    return head + base64.b64encode(rng.randbytes(size_bytes))[: size_bytes - len(head) - 2] + b'"}'


class InOrder:
    """Checks that the first `count` records come back, each once and in order. It keeps none of them."""

    def __init__(self, records: Records, count: int) -> None:
        self._records = records
        self._count = count
        self._seen = 0

    def take(self, values: Sequence[bytes | None]) -> None:
        expected = self._records.slice(self._seen, len(values))
        if values != expected:
            wrong = next(n for n, value in enumerate(values) if value != expected[n])
            raise VerificationError(f"the record at position {self._seen + wrong} is not the one that was appended")
        self._seen += len(values)

    def finish(self) -> None:
        if self._seen != self._count:
            raise VerificationError(f"{self._count} records were acknowledged and {self._seen} read back")


def check_any_order(found: Sequence[bytes | None], expected: Sequence[bytes]) -> None:
    if len(found) != len(expected):
        raise VerificationError(f"{len(expected)} records were acknowledged and {len(found)} read back")
    if sorted(value or b"" for value in found) != sorted(expected):
        raise VerificationError("the records read back are not the ones that were appended")
