"""Mutual authentication of brokers, which comes before any hello of a broker's.

Each end shows that it knows a peer secret, by a MAC of both ends' fresh nonces. The dialling end goes first, so that a
stranger gets nothing to guess against. The MAC covers the listener's certificate, so it is of no use to a middleman.
"""

import hmac
from contextlib import nullcontext
from secrets import token_bytes
from typing import Annotated, TypeVar

from msgspec import Meta, Struct
from msgspec.msgpack import Decoder, encode

from quorumlog.config.certificates import TlsIdentity
from quorumlog.config.credentials import Credentials
from quorumlog.gateway.native.greeting import IncomingConnection
from quorumlog.net.framing import FrameReader, encode_frame
from quorumlog.net.handshake import ClientHello, Refused, Unwelcome, encode_hello, read_greeting, read_handshake_frame
from quorumlog.net.network import Network
from quorumlog.net.stream import ByteStream, TimeoutScope
from quorumlog.net.tls import TlsStream, secure
from quorumlog.protocol.addresses import Address
from quorumlog.protocol.errors import ProtocolError

H = TypeVar("H")

_NONCE_BYTES = 32  # not from the random seam, which can be foretold; their values decide nothing in a simulation
_CURE = "every broker needs a --token-file with the same peer_secret"


class Challenge(Struct, tag="challenge"):
    """Each end sends one, the dialling end as its first hello. Proofs follow, and then the real hello."""

    nonce: Annotated[bytes, Meta(min_length=_NONCE_BYTES, max_length=_NONCE_BYTES)]


class Proof(Struct, tag="proof"):
    """A MAC under each secret that the sender has. One that matches is enough."""

    macs: list[bytes]


_CHALLENGES: Decoder[Challenge | Unwelcome] = Decoder(Challenge | Unwelcome)
_PROOFS: Decoder[Proof | Unwelcome] = Decoder(Proof | Unwelcome)


class _Transcript(Struct, frozen=True):
    dialler: Challenge
    listener: Challenge
    certificate: bytes | None

    def prove(self, end: str, secrets: list[bytes]) -> Proof:
        message = encode(["quorumlog peer", end, self.dialler.nonce, self.listener.nonce, self.certificate])
        return Proof([hmac.digest(secret, message, "sha256") for secret in secrets])

    def accepts(self, proof: Proof | Unwelcome, end: str, secrets: list[bytes]) -> bool:
        expected = self.prove(end, secrets).macs
        return isinstance(proof, Proof) and any(hmac.compare_digest(a, b) for a in proof.macs for b in expected)


class PeerNetwork:
    """A Network that authenticates both ends of each connection that it dials. `timeout_scope` bounds a round trip."""

    def __init__(self, network: Network, credentials: Credentials, timeout_scope: TimeoutScope = nullcontext) -> None:
        self.accept = network.accept
        self._network = network
        self._credentials = credentials
        self._timeout_scope = timeout_scope

    async def connect(self, address: Address, timeout_scope: TimeoutScope | None = None, /) -> ByteStream:
        """It may also raise TlsError, ProtocolError or Refused."""
        identity, keyring = self._credentials.identity, self._credentials.keyring
        stream = await self._network.connect(address, timeout_scope := timeout_scope or self._timeout_scope)
        if identity:
            stream = await secure(stream, identity.peer, address, timeout_scope)
        try:
            if keyring:
                await self._prove(stream, keyring.peer_secrets)
        except BaseException:
            stream.close()
            raise
        return stream

    async def read_hello(
        self, incoming: IncomingConnection, hellos: Decoder[H | Challenge], shown: TlsIdentity | None
    ) -> H:
        """The incoming connection's real hello. Any but a plain client's is Refused, unless it comes from a broker."""
        hello, doubt = await incoming.read_hello(hellos), None
        if isinstance(hello, Challenge):
            await self._check(incoming, hello, shown)
            hello = await incoming.read_hello(hellos)
        elif self._credentials.keyring:
            doubt = f"has not proved to be one: {_CURE}"
        if shown and shown.asks_peers and not _certificate_of(incoming.stream):
            doubt = "has shown no certificate: give every broker --tls-ca"
        if isinstance(hello, Challenge):
            raise ProtocolError("a second challenge came in place of a hello")
        if doubt and (not isinstance(hello, ClientHello) or hello.forwarding):
            raise Refused(Unwelcome(f"only a broker may ask that, and the caller {doubt}"))
        return hello

    async def _prove(self, stream: ByteStream, secrets: list[bytes]) -> None:
        frames, mine = FrameReader(), Challenge(token_bytes(_NONCE_BYTES))
        with self._timeout_scope():
            await stream.send(encode_hello(mine))
            transcript = _Transcript(mine, await read_greeting(stream, frames, _CHALLENGES), _certificate_of(stream))
        with self._timeout_scope():
            await stream.send(encode_frame(transcript.prove("dialler", secrets)))
            proof = await read_greeting(stream, frames, _PROOFS)
        if not transcript.accepts(proof, "listener", secrets):
            raise Refused(Unwelcome(f"what answers there has not proved to be a broker of this cluster: {_CURE}"))

    async def _check(self, incoming: IncomingConnection, theirs: Challenge, shown: TlsIdentity | None) -> None:
        keyring, mine = self._credentials.keyring, Challenge(token_bytes(_NONCE_BYTES))
        if not keyring or not keyring.peer_secrets:
            raise Refused(Unwelcome(f"the broker that was dialled has no peer secret: {_CURE}"))
        transcript = _Transcript(theirs, mine, shown.certificate if shown else None)
        await incoming.stream.send(encode_frame(mine))
        if not transcript.accepts(
            await read_handshake_frame(incoming.stream, incoming.frames, _PROOFS), "dialler", keyring.peer_secrets
        ):
            raise Refused(Unwelcome(f"the peer secrets differ: {_CURE}"))
        await incoming.stream.send(encode_frame(transcript.prove("listener", keyring.peer_secrets)))


def _certificate_of(stream: ByteStream) -> bytes | None:
    return stream.peer_certificate if isinstance(stream, TlsStream) else None
