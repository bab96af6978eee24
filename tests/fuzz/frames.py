"""The frames on a connection. An input is a decoder's number, a chunk size, a flag, and then the stream.

With the flag set, the stream is bodies between separators, and each gets a true length and checksum.
"""

import struct

from fastcrc import crc32
from msgspec.msgpack import Decoder, encode

from quorumlog.broker.peers.wire import FRAMES, INTRODUCTION_REPLIES
from quorumlog.broker.process.broker import Hello
from quorumlog.net.framing import FrameReader, encode_frame
from quorumlog.net.handshake import GREETINGS
from quorumlog.protocol.errors import ProtocolError
from quorumlog.protocol.limits import MIB
from quorumlog.protocol.replies import ANSWERS
from quorumlog.protocol.requests import CALLS

from .examples import examples_of
from .words import MESSAGE_PACK, SEPARATOR

MAX_ALLOCATED_BYTES = 4 * MIB
WORDS = [*MESSAGE_PACK, SEPARATOR]

_DECODERS = [CALLS, ANSWERS, FRAMES, Decoder(Hello), GREETINGS, INTRODUCTION_REPLIES]


def seeds():
    for number, decoder in enumerate(_DECODERS):
        messages = examples_of(decoder)
        yield from (bytes([number, 7, 1]) + encode(message) for message in messages)
        yield bytes([number, 0, 1]) + SEPARATOR.join(map(encode, messages[:3]))
        yield bytes([number, 0, 0]) + b"".join(map(encode_frame, messages[:3]))


def parse(data):
    """The same messages come out however the stream is cut up, and each can be sent on."""
    number, chunk, repair = data[:3].ljust(3, b"\0")
    decoder, stream = _DECODERS[number % len(_DECODERS)], data[3:]
    if repair & 1:
        stream = b"".join(struct.pack("<II", len(body), crc32.iscsi(body)) + body for body in stream.split(SEPARATOR))
    frames, ending = _read(decoder, [stream])
    size = max(chunk + 1, len(stream) // 64)
    assert _read(decoder, [stream[at : at + size] for at in range(0, len(stream), size)]) == (frames, ending)
    assert _read(decoder, frames) == (frames, "whole")
    return ending == "whole"


def _read(decoder, chunks):
    """Messages are compared as frames, since a NaN is not equal to itself."""
    reader, frames = FrameReader(), []
    try:
        for chunk in chunks:
            reader.feed(chunk)
            for message in reader.drain(decoder):
                frames.append(encode_frame(message))
    except ProtocolError:
        return frames, "refused"
    return frames, "cut short" if reader.mid_frame else "whole"
