"""How every connection opens: a preamble that names the wire version, one hello frame, and one frame in answer."""

import re
import struct
from contextlib import nullcontext
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.msgpack import Decoder

from quorumlog.protocol.addresses import Address
from quorumlog.protocol.errors import ProtocolError
from quorumlog.protocol.features import FeatureNames
from quorumlog.protocol.limits import MAX_HANDSHAKE_BYTES

from .framing import FrameReader, encode_frame
from .stream import ByteStream, Connect, TimeoutScope, TlsError, receive

G = TypeVar("G")

WIRE_VERSION = 1

_MAGIC = b"QLOG"
_PREAMBLE = struct.Struct("<4sH")
PREAMBLE_BYTES = _PREAMBLE.size

TOKEN = re.compile(r"[!-~]{1,512}")


class ClientHello(Struct, tag="client", frozen=True):
    """A client's first frame. Brokers send each other a hello of their own."""

    cluster_id: str | None = None  # the cluster that this client has already talked to
    forwarding: bool = False  # a gateway: answer from this broker, and forward no further
    token: str | None = None
    exposed: bool = False  # it comes through a gateway beyond loopback, so a broker that has no tokens must refuse
    features: FeatureNames = ()  # those that the client has

    def __repr__(self) -> str:
        return f"ClientHello({self.cluster_id!r}, forwarding={self.forwarding})"  # and never the token


class Welcome(Struct, tag="welcome"):
    """Accepts a hello. A client that awaits an answer, and hears nothing for `silence_ms`, drops the connection."""

    cluster_id: str
    broker: int
    silence_ms: int
    monitors: bool = True  # the client may see every topic and group
    features: FeatureNames = ()  # to a client, those that are on in the cluster; to a peer, those that the broker has


class Unwelcome(Struct, tag="unwelcome"):
    """Refuses a hello, and ends the connection. `passing` says that the cause is temporary, so a retry may help."""

    reason: str
    passing: bool = False
    denied: Literal["token", "tls"] | None = None  # what the client must fix: every broker would refuse it


GREETINGS: Decoder[Welcome | Unwelcome] = Decoder(Welcome | Unwelcome)


def encode_hello(hello: object) -> bytes:
    return _PREAMBLE.pack(_MAGIC, WIRE_VERSION) + encode_frame(hello)


def opens_tls(data: bytes) -> bool:
    """Whether these first bytes of a connection are a TLS handshake or alert."""
    return data[:1] in (b"\x15", b"\x16") and data[1:2] in (b"", b"\x03")


def check_preamble(data: bytes) -> None:
    if opens_tls(data):
        raise ProtocolError("the client speaks TLS, and this port does not: start it with --tls-cert and --tls-key")
    magic, version = _PREAMBLE.unpack_from(data)
    if magic != _MAGIC:
        raise ProtocolError("this port speaks Quorumlog's own protocol, and these bytes are something else")
    if version != WIRE_VERSION:
        raise ProtocolError(f"wire version {version} was asked for; this broker speaks version {WIRE_VERSION}")


class Refused(Exception):
    """A broker answered the hello and said no."""

    def __init__(self, unwelcome: Unwelcome) -> None:
        super().__init__(unwelcome.reason)
        self.unwelcome = unwelcome
        self.passing = unwelcome.passing


async def greet(
    connect: Connect,
    address: Address,
    hello: object,
    greetings: Decoder[G | Unwelcome],
    timeout_scope: TimeoutScope = nullcontext,
) -> tuple[ByteStream, FrameReader, G]:
    """Connect and shake hands. `timeout_scope` bounds only the hello. Raises OSError, ProtocolError or Refused."""
    try:
        stream, frames = await connect(address), FrameReader()
        try:
            with timeout_scope():
                await stream.send(encode_hello(hello))
                return stream, frames, await read_greeting(stream, frames, greetings)
        except BaseException:
            stream.close()
            raise
    except TlsError as error:
        raise Refused(Unwelcome(str(error), denied="tls")) from None


async def read_handshake_frame(stream: ByteStream, frames: FrameReader, messages: Decoder[G]) -> G:
    """The next frame, held to the handshake's small size limit, since the sender is not yet authenticated."""
    while (message := frames.next(messages, MAX_HANDSHAKE_BYTES)) is None:
        frames.feed(await receive(stream))
    return message


async def read_greeting(stream: ByteStream, frames: FrameReader, greetings: Decoder[G | Unwelcome]) -> G:
    """The answer to a hello. Raises Refused if that is Unwelcome."""
    if isinstance(greeting := await read_handshake_frame(stream, frames, greetings), Unwelcome):
        raise Refused(greeting)
    return greeting
