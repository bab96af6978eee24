"""A snapshot in transit: cut into chunks at the leader, put together and checked at the follower (paper §7)."""

import msgspec
from fastcrc import crc32

from .entries import Snapshot
from .messages import InstallSnapshot


class OutgoingSnapshot:
    """One chunk is under way at a time. `offset` is how much the follower is known to have."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.last_index = snapshot.index
        self.offset = 0
        self._last_term = snapshot.term
        self._data = msgspec.msgpack.encode(snapshot)
        self._checksum = crc32.iscsi(self._data)

    def chunk(self, term: int, max_bytes: int) -> InstallSnapshot:
        data = self._data[self.offset : self.offset + max_bytes]
        total_bytes = len(self._data)
        return InstallSnapshot(term, self.last_index, self._last_term, total_bytes, self._checksum, self.offset, data)


class IncomingSnapshot:
    """It lives in memory until it is whole, so a transfer that is cut short leaves nothing behind."""

    def __init__(self) -> None:
        self._identity: tuple[int, int] | None = None
        self._data = bytearray()

    @property
    def received_bytes(self) -> int:
        return len(self._data)

    def add(self, chunk: InstallSnapshot) -> Snapshot | None:
        """The snapshot, once it is whole. One that fails its checksum starts again from nothing."""
        if self._identity != (chunk.last_index, chunk.checksum):
            self._identity = (chunk.last_index, chunk.checksum)
            self._data.clear()
        if chunk.offset == len(self._data):
            self._data += chunk.data
        if len(self._data) < chunk.total_bytes:
            return None
        data, self._data = bytes(self._data), bytearray()
        return msgspec.msgpack.decode(data, type=Snapshot) if crc32.iscsi(data) == chunk.checksum else None
