"""Tunes the C allocator, so that large buffers are used again and not faulted in afresh or kept by idle threads."""

from contextlib import suppress
from functools import cache

from quorumlog.protocol.limits import MIB

_M_ARENA_MAX = -8  # from glibc's malloc.h


@cache
def reuse_large_buffers() -> None:
    """Once glibc has seen a block this large freed, it takes smaller ones from its heap, and keeps twice this there.

    Otherwise the page faults for a large frame cost more than all its copies. Other allocators are not affected.
    """
    bytes(16 * MIB)


def share_one_heap() -> None:
    """Call it before any thread starts. Under the GIL threads seldom allocate at once, so they lose nothing by it.

    Otherwise glibc gives each thread a heap of its own, which stays as large as the largest job that it has run.
    """
    with suppress(ImportError, AttributeError, OSError):  # there is no ctypes, or this is another C library
        import ctypes

        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
