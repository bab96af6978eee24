"""Keeps the C allocator from returning large buffers to the system, only to fault their pages in again."""

from functools import cache

from quorumlog.protocol.limits import MIB


@cache
def reuse_large_buffers() -> None:
    """Once glibc has seen a block this large freed, it takes smaller ones from its heap, and keeps twice this there.

    Otherwise the page faults for a large frame cost more than all its copies. Other allocators are not affected.
    """
    bytes(16 * MIB)
