"""A listener's last word on a connection."""

import trio

from ..partitions.clock import Clock
from ..protocol.framing import encode_frame
from .client.connection import ByteStream, receive

_FAREWELL_S = 0.25


async def say_farewell(stream: ByteStream, clock: Clock, message: object) -> None:
    """Closing a socket with unread bytes resets it, and the reason would be lost, so they are read for a moment."""
    with clock.move_on_after(_FAREWELL_S):
        try:
            await stream.send(encode_frame(message))
            while True:
                await receive(stream)
                await trio.lowlevel.checkpoint()
        except OSError:
            pass
