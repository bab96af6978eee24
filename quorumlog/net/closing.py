"""Sends the last frame of a connection, which tells the other end why it is being closed."""

import trio

from quorumlog.runtime.clock import Clock

from .framing import encode_frame
from .stream import ByteStream, receive

_LINGER_S = 0.25


async def send_last_frame(stream: ByteStream, clock: Clock, message: object) -> None:
    """Send it, then drain the stream briefly. Closing with unread bytes would send a reset, which can discard it."""
    with clock.move_on_after(_LINGER_S):
        try:
            await stream.send(encode_frame(message))
            while True:
                await receive(stream)
                await trio.lowlevel.checkpoint()
        except OSError:
            pass
