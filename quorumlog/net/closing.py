"""A listener's last word on a connection."""

import trio

from quorumlog.runtime.clock import Clock

from .framing import encode_frame
from .stream import ByteStream, receive

_LINGER_S = 0.25


async def send_last_frame(stream: ByteStream, clock: Clock, message: object) -> None:
    """Closing a socket with unread bytes resets it, and the reason would be lost, so they are read for a moment."""
    with clock.move_on_after(_LINGER_S):
        try:
            await stream.send(encode_frame(message))
            while True:
                await receive(stream)
                await trio.lowlevel.checkpoint()
        except OSError:
            pass
