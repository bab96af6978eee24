"""Kafka's frames on a connection: a length, and that many bytes. Those of a request count against the memory budget."""

from quorumlog.net.handshake import opens_tls
from quorumlog.net.stream import ByteStream, EagerStream
from quorumlog.protocol.errors import ProtocolError
from quorumlog.protocol.limits import KIB
from quorumlog.runtime.budget import Pool
from quorumlog.runtime.clock import Clock

SMALL_BYTES = 64 * KIB  # a frame up to this is read whatever the budget says, so that heartbeats get through
_LENGTH_BYTES = 4
_PIECE_BYTES = 256 * KIB
_STALL_S = 10.0  # the deadline for each piece, since a stalled client holds memory that others wait for


class Frames:
    """Reads and writes one connection's frames. `held_bytes` is what its unreleased frames hold of the pool."""

    def __init__(self, stream: ByteStream, pool: Pool, clock: Clock) -> None:
        self.held_bytes = 0
        self._stream = stream
        self._try_send = stream.try_send if isinstance(stream, EagerStream) else None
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
        """A large frame waits for room once its first part has come, and is held until it is released."""
        pieces: list[bytes | memoryview] = []
        await self._gather(pieces, min(length, SMALL_BYTES))
        if length > SMALL_BYTES:
            await self.hold(length)
            for start in range(SMALL_BYTES, length, _PIECE_BYTES):
                await self._gather(pieces, min(length - start, _PIECE_BYTES))
        return b"".join(pieces)

    async def hold(self, size_bytes: int) -> None:
        await self._pool.acquire(size_bytes)
        self.held_bytes += size_bytes

    def take(self, size_bytes: int) -> None:
        """Take more room without waiting, for a frame that already holds some."""
        self._pool.take(size_bytes)
        self.held_bytes += size_bytes

    def release(self, size_bytes: int) -> None:
        self.held_bytes -= size_bytes
        self._pool.give(size_bytes)

    async def send(self, frame: bytes) -> None:
        sent_bytes = self._try_send(frame) if self._try_send else 0
        for start in range(sent_bytes, len(frame), _PIECE_BYTES):
            with self._clock.move_on_after(_STALL_S) as timeout_scope:
                await self._stream.send(frame[start : start + _PIECE_BYTES])
            if timeout_scope.cancelled_caught:
                raise ProtocolError(f"it has read nothing of a response for {_STALL_S:g} s")

    async def _gather(self, pieces: list[bytes | memoryview], size_bytes: int) -> None:
        if len(self._rest) < size_bytes:
            with self._clock.move_on_after(_STALL_S) as timeout_scope:
                while len(self._rest) < size_bytes:
                    pieces.append(self._rest)
                    size_bytes -= len(self._rest)
                    self._rest = memoryview(await self._receive(max(size_bytes, SMALL_BYTES)))
            if timeout_scope.cancelled_caught:
                raise ProtocolError(f"it has stalled for {_STALL_S:g} s in the middle of a request")
        pieces.append(self._rest[:size_bytes])
        self._rest = self._rest[size_bytes:]

    async def _receive(self, max_bytes: int) -> bytes:
        if data := await self._stream.receive(max_bytes):
            return data
        raise ConnectionResetError
