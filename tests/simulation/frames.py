"""Reads back what has been sent over the simulated network, as messages."""

from msgspec import Struct
from msgspec.msgpack import Decoder

from quorumlog.broker.peers.wire import FRAMES, IntroductionReply, PeerHello
from quorumlog.broker.process.broker import Hello
from quorumlog.net.framing import FrameReader, encode_frame
from quorumlog.net.handshake import PREAMBLE_BYTES, Unwelcome, Welcome
from quorumlog.protocol.replies import ANSWERS
from quorumlog.protocol.requests import CALLS

_HELLOS = Decoder(Hello)
_GREETINGS = Decoder(Welcome | Unwelcome | IntroductionReply)


class SentFrame(Struct, frozen=True):
    at_s: float
    source: int | str
    target: int | str
    message: object

    @property
    def size_bytes(self):
        return len(encode_frame(self.message))


def sent_frames(network, since_s=0.0):
    """Every whole frame that was sent from that time on, whether or not it arrived. Oldest first."""
    frames = []
    for stream in network.streams:
        if stream.dialled and (there := _decode(stream, _HELLOS, lambda hello: _decoder(hello, CALLS))):
            back = _decoder(there[0].message, ANSWERS)
            frames += there + _decode(stream.peer, _GREETINGS, lambda _, back=back: back)
    return sorted((frame for frame in frames if frame.at_s >= since_s), key=lambda frame: frame.at_s)


def _decoder(hello, for_a_client):
    return FRAMES if isinstance(hello, PeerHello) else for_a_client


def _decode(stream, decoder, decoder_after):
    frames, reader, skip_bytes = [], FrameReader(), PREAMBLE_BYTES if stream.dialled else 0
    for at_s, data in stream.sent:
        reader.feed(data[skip_bytes:])
        skip_bytes = max(0, skip_bytes - len(data))
        while (message := reader.next(decoder)) is not None:
            frames.append(SentFrame(at_s, stream.host, stream.peer.host, message))
            decoder = decoder_after(frames[0].message)
    return frames
