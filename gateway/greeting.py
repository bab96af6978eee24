"""The listening side of the handshake."""

from typing import TypeVar

from msgspec.msgpack import Decoder

from ..partitions.clock import Clock
from ..protocol.errors import ProtocolError
from ..protocol.framing import FrameReader
from ..protocol.handshake import PREAMBLE_BYTES, check_preamble
from ..protocol.limits import MAX_HANDSHAKE_BYTES
from .admission import Admission
from .client.connection import ByteStream, receive

H = TypeVar("H")

HANDSHAKE_TIMEOUT_S = 10.0


async def read_hello(
    stream: ByteStream, frames: FrameReader, hellos: Decoder[H], clock: Clock, admission: Admission
) -> H:
    """Raises OSError or ProtocolError."""
    with admission.handshake() as crowded, clock.move_on_after(HANDSHAKE_TIMEOUT_S):
        data = b""
        while len(data) < PREAMBLE_BYTES:
            data += await receive(stream)
        check_preamble(data)
        frames.feed(data[PREAMBLE_BYTES:])
        while (hello := frames.next(hellos, MAX_HANDSHAKE_BYTES)) is None:
            frames.feed(await receive(stream))
        return hello
    if crowded.cancelled_caught:
        raise ConnectionAbortedError("too many connections have yet to say hello")
    raise ProtocolError(f"no hello came within {HANDSHAKE_TIMEOUT_S:g} s")
