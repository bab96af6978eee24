"""How every connection opens: a preamble that names the wire version, one hello frame, and one frame in answer."""

import struct

from msgspec import Struct
from msgspec.msgpack import Decoder

from .errors import ProtocolError
from .framing import encode_frame

WIRE_VERSION = 1

_MAGIC = b"QLOG"
_PREAMBLE = struct.Struct("<4sH")
PREAMBLE_BYTES = _PREAMBLE.size


class ClientHello(Struct, tag="client"):
    cluster_id: str | None = None  # the cluster that this client has already talked to
    forwarding: bool = False  # a gateway: answer from this broker, and forward no further


class Welcome(Struct, tag="welcome"):
    """While it owes an answer, a broker is never silent for `silence_ms`: a client takes that for a lost connection."""

    cluster_id: str
    broker: int
    silence_ms: int


class Unwelcome(Struct, tag="unwelcome"):
    """The last frame of a connection that the broker closes. `passing` says that trying again may help."""

    reason: str
    passing: bool = False


GREETINGS: Decoder[Welcome | Unwelcome] = Decoder(Welcome | Unwelcome)


def encode_hello(hello: object) -> bytes:
    return _PREAMBLE.pack(_MAGIC, WIRE_VERSION) + encode_frame(hello)


def check_preamble(data: bytes) -> None:
    magic, version = _PREAMBLE.unpack_from(data)
    if magic != _MAGIC:
        raise ProtocolError("this port speaks Quorumlog's own protocol, and these bytes are something else")
    if version != WIRE_VERSION:
        raise ProtocolError(f"wire version {version} was asked for; this broker speaks version {WIRE_VERSION}")
