"""The listening side of the handshake: TLS if there is a certificate, then the hello."""

import logging
import ssl
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.msgpack import Decoder

from quorumlog.config.certificates import TlsIdentity
from quorumlog.config.credentials import Credentials
from quorumlog.gateway.routing.admission import ConnectionLimit
from quorumlog.net.closing import send_last_frame
from quorumlog.net.framing import FrameReader
from quorumlog.net.handshake import PREAMBLE_BYTES, Refused, Unwelcome, check_preamble, opens_tls, read_handshake_frame
from quorumlog.net.sockets import SocketStream
from quorumlog.net.stream import ByteStream, TlsError, receive
from quorumlog.net.tls import TlsStream
from quorumlog.protocol.errors import ProtocolError
from quorumlog.runtime.clock import Clock

H = TypeVar("H")

HANDSHAKE_TIMEOUT_S = 10.0
_QUIET_S = 10.0  # for which a reason is not logged again
_MAX_LOGGED_REASONS = 100  # in that time

logger = logging.getLogger(__name__)


async def accept_tls(plain: ByteStream, context: ssl.SSLContext) -> TlsStream | None:
    """Do the server's TLS handshake, or return None if the client sent plaintext.

    The caller sets the deadline, and closes `plain`.
    """
    if not opens_tls(received := await receive(plain)):
        return None
    stream = TlsStream(plain, context)
    await stream.shake_hands(received)
    return stream


class IncomingConnection:
    """A connection that is not admitted yet. After `secure`, `stream` is the encrypted stream."""

    def __init__(self, stream: ByteStream) -> None:
        self.stream = stream
        self.frames = FrameReader()
        self.from_host = f" from {stream.remote_host()}" if isinstance(stream, SocketStream) else ""

    async def secure(self, context: ssl.SSLContext) -> None:
        if (stream := await accept_tls(self.stream, context)) is None:
            cure = "a client needs --tls-ca FILE or --tls (tls= in Python), and a broker --tls-cert and --tls-key"
            raise Refused(Unwelcome(f"this port speaks only TLS: {cure}", denied="tls"))
        self.stream = stream

    async def read_hello(self, hellos: Decoder[H]) -> H:
        data = b""
        while len(data) < PREAMBLE_BYTES:
            data += await receive(self.stream)
        check_preamble(data)
        self.frames.feed(data[PREAMBLE_BYTES:])
        return await read_handshake_frame(self.stream, self.frames, hellos)


class Greeter:
    """Runs the handshake of one listener's connections up to the hello, and tells a refused client why."""

    def __init__(self, credentials: Credentials, clock: Clock, admission: ConnectionLimit) -> None:
        self._admission = admission
        self._credentials = credentials
        self._clock = clock
        self._logged: set[str] = set()
        self._forget_at_s = 0.0

    async def greet(self, incoming: IncomingConnection, read: Callable[[TlsIdentity | None], Awaitable[H]]) -> H | None:
        """Do TLS, then return the result of `read`, which gets the TLS identity that was used. None after a refusal."""
        identity = self._credentials.identity
        refusal = Unwelcome(f"no hello came within {HANDSHAKE_TIMEOUT_S:g} s")
        with self._admission.handshake() as handshake, self._clock.move_on_after(HANDSHAKE_TIMEOUT_S):
            try:
                if identity:
                    await incoming.secure(identity.native)
                return await read(identity)
            except (ProtocolError, TlsError) as error:
                refusal = Unwelcome(str(error))
            except Refused as refused:
                refusal = refused.unwelcome
        if not handshake.cancelled_caught:
            await self.refuse(incoming, refusal)
        return None

    async def refuse(self, incoming: IncomingConnection, refusal: Unwelcome, *, quietly: bool = False) -> None:
        """Send the refusal. A refused broker keeps reconnecting, so each reason is logged at most once per _QUIET_S."""
        if self._clock.now() >= self._forget_at_s:
            self._logged, self._forget_at_s = set(), self._clock.now() + _QUIET_S
        is_new = refusal.reason not in self._logged
        if is_new and not quietly and not refusal.passing and len(self._logged) < _MAX_LOGGED_REASONS:
            self._logged.add(refusal.reason)
            logger.warning("refused a connection%s: %s", incoming.from_host, refusal.reason)
        await send_last_frame(incoming.stream, self._clock, refusal)
