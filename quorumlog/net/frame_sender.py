"""The sending half of a broker's connection. Callers never wait; they look at `unsent_bytes` and hold back."""

from collections import deque
from collections.abc import Callable

from quorumlog.protocol.limits import KIB
from quorumlog.runtime.clock import Clock
from quorumlog.runtime.wakeup import Wakeup

from .framing import encode_frame
from .stream import ByteStream, EagerStream

# A message that follows a pause goes straight to the socket. Those that follow it closely share one system call.
_PAUSE_S = 100e-6
_PIECE_BYTES = 256 * KIB  # per send: one big send would copy the whole queue, and hide a slow reader's progress


class FrameSender:
    """Queues frames and sends them in order. Keep `run` going in a task: it raises OSError if the connection fails."""

    def __init__(self, stream: ByteStream, clock: Clock, on_sent: Callable[[], None] = lambda: None) -> None:
        self.unsent_bytes = 0
        self.sent_pieces = 0
        self._stream = stream
        self._try_send = stream.try_send if isinstance(stream, EagerStream) else None
        self._clock = clock
        self._on_sent = on_sent
        self._frames: deque[bytes] = deque()
        self._sending = b""
        self._wakeup = Wakeup()
        self._eager_from_s = 0.0

    def put(self, message: object) -> None:
        frame = encode_frame(message)
        if self._try_send and not self.unsent_bytes and self._clock.now() >= self._eager_from_s:
            frame = frame[self._try_send(frame) :]
            self._eager_from_s = self._clock.now() + _PAUSE_S
        if frame:
            self._frames.append(frame)
            self.unsent_bytes += len(frame)
            self._wakeup.notify()

    def discard(self) -> None:
        """Free the queue once the connection has ended. The garbage collector might take long to get to it."""
        self._frames.clear()
        self._sending = b""

    async def run(self) -> None:
        while True:
            await self._wakeup.wait()
            while self._frames:
                self._sending = self._next_data()
                await self._send()

    def _next_data(self) -> bytes:
        frames = [self._frames.popleft()]
        room_bytes = _PIECE_BYTES - len(frames[0])
        while self._frames and (room_bytes := room_bytes - len(self._frames[0])) >= 0:
            frames.append(self._frames.popleft())
        return b"".join(frames)

    async def _send(self) -> None:
        size_bytes = len(self._sending)
        for start in range(0, size_bytes, _PIECE_BYTES):
            await self._stream.send(self._sending[start : start + _PIECE_BYTES])
            self.sent_pieces += 1
        self._sending = b""
        self.unsent_bytes -= size_bytes
        self._on_sent()
