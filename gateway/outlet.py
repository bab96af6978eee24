"""The sending half of a broker's connection. Callers never wait; they look at `unsent_bytes` and hold back."""

from collections.abc import Callable

from ..partitions.clock import Clock
from ..partitions.doorbell import Doorbell
from ..protocol.framing import encode_frame
from .client.connection import ByteStream, EagerStream

# A message that follows a pause goes straight to the socket. Those that follow it closely share one system call.
_PAUSE_S = 100e-6


class Outlet:
    """Keep `run` going in a task. It raises OSError when the connection fails."""

    def __init__(self, stream: ByteStream, clock: Clock, on_sent: Callable[[], None] = lambda: None) -> None:
        self.unsent_bytes = 0
        self._stream = stream
        self._try_send = stream.try_send if isinstance(stream, EagerStream) else None
        self._clock = clock
        self._on_sent = on_sent
        self._frames: list[bytes] = []
        self._doorbell = Doorbell()
        self._eager_from_s = 0.0

    def put(self, message: object) -> None:
        frame = encode_frame(message)
        if self._try_send and not self.unsent_bytes and self._clock.now() >= self._eager_from_s:
            frame = frame[self._try_send(frame) :]
            self._eager_from_s = self._clock.now() + _PAUSE_S
        if frame:
            self._frames.append(frame)
            self.unsent_bytes += len(frame)
            self._doorbell.ring()

    async def run(self) -> None:
        while True:
            await self._doorbell.wait()
            data = b"".join(self._frames)
            self._frames.clear()
            await self._stream.send(data)
            self.unsent_bytes -= len(data)
            self._on_sent()
