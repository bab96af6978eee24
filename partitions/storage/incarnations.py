"""An incarnation says which data directory a replica lives in, and which of that directory's replicas it is.

A broker can therefore tell by itself that a member is lost for good: it lived in another directory, or a later one
has taken its place here.
"""

import hashlib
from functools import lru_cache

_VERSION_BITS = 24


@lru_cache(maxsize=1024)
def incarnation_of(disk_id: str, version: int = 0) -> int:
    """63 bits. Within one directory, a later version gives a higher number."""
    tag = int.from_bytes(hashlib.sha256(disk_id.encode()).digest()[:5]) >> 1
    return tag << _VERSION_BITS | version


def version_on(disk_id: str, incarnation: int) -> int | None:
    """The version within the incarnation, or None if the incarnation belongs to another data directory."""
    version = incarnation - incarnation_of(disk_id)
    return version if 0 <= version < 1 << _VERSION_BITS else None
