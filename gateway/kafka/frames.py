"""Kafka's frames on a connection: a length, and that many bytes. Those of a request count against the memory budget."""

from ...partitions.budget import Pool
from ...partitions.clock import Clock
from ...protocol.errors import ProtocolError
from ...protocol.handshake import opens_tls
from ...protocol.limits import KIB, MIB
from ..client.connection import ByteStream

SMALL_BYTES = 64 * KIB  # a frame up to this is read whatever the budget says, so that heartbeats get through
_LENGTH_BYTES = 4
_STALL_S = 15.0
_PIECE_BYTES = 256 * KIB


class Frames:
    """`held_bytes` are in the pool: of the frames that have been read and not released, and of one that has begun."""

    def __init__(self, stream: ByteStream, pool: Pool, clock: Clock) -> None:
        self.held_bytes = 0
        self._stream = stream
        self._pool = pool
        self._clock = clock
        self._rest = memoryview(b"")

    async def next_length(self) -> int:
        """Raises OSError once the client has gone."""
        while len(self._rest) < _LENGTH_BYTES:
            self._rest = memoryview(bytes(self._rest) + await self._receive(SMALL_BYTES))
        head, self._rest = bytes(self._rest[:_LENGTH_BYTES]), self._rest[_LENGTH_BYTES:]
        if opens_tls(head):
            raise ProtocolError("it speaks TLS, and this listener has no --tls-cert")
        return int.from_bytes(head)

    async def read(self, length: int) -> bytes:
        """Room is taken as bytes come, so a length that is merely claimed keeps nobody waiting."""
        pieces: list[bytes | memoryview] = [self._rest[:length]]
        missing_bytes, self._rest = length - len(pieces[0]), self._rest[length:]
        self._hold(len(pieces[0]))
        while missing_bytes:
            with self._clock.move_on_after(_STALL_S) as patience:
                if length > SMALL_BYTES:
                    await self._pool.acquire(0)
                pieces.append(data := await self._receive(min(missing_bytes, MIB)))
            if patience.cancelled_caught:
                cause = self._pool.describe() if self._pool.full else "it has stalled"
                raise ProtocolError(f"its request has got no further for {_STALL_S:g} s: {cause}")
            missing_bytes -= len(data)
            self._hold(len(data))
        return b"".join(pieces)

    def release(self, size_bytes: int) -> None:
        self.held_bytes -= size_bytes
        self._pool.give(size_bytes)

    async def send(self, frame: bytes) -> None:
        for start in range(0, len(frame), _PIECE_BYTES):
            with self._clock.move_on_after(_STALL_S) as patience:
                await self._stream.send(frame[start : start + _PIECE_BYTES])
            if patience.cancelled_caught:
                raise ProtocolError(f"it has read nothing of a response for {_STALL_S:g} s")

    def _hold(self, size_bytes: int) -> None:
        self.held_bytes += size_bytes
        self._pool.take(size_bytes)

    async def _receive(self, max_bytes: int) -> bytes:
        if data := await self._stream.receive(max_bytes):
            return data
        raise ConnectionResetError
