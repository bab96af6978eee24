"""The listening side of the handshake: TLS if there is a certificate, then the hello."""

import logging
import ssl
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.msgpack import Decoder

from ..config.certificates import Identity
from ..config.credentials import Credentials
from ..partitions.clock import Clock
from ..protocol.errors import ProtocolError
from ..protocol.framing import FrameReader
from ..protocol.handshake import PREAMBLE_BYTES, Unwelcome, check_preamble, opens_tls
from .admission import Admission
from .client.connection import ByteStream, Refused, TlsError, hear, receive
from .client.sockets import SocketStream
from .client.tls import TlsStream
from .farewell import say_farewell

H = TypeVar("H")

HANDSHAKE_TIMEOUT_S = 10.0
_QUIET_S = 10.0  # for which a reason is not logged again
_MAX_LOGGED_REASONS = 100  # in that time

logger = logging.getLogger(__name__)


async def accept_tls(plain: ByteStream, context: ssl.SSLContext) -> TlsStream | None:
    """For any listener. None if the client speaks in the clear. The caller sets the deadline, and closes `plain`."""
    if not opens_tls(received := await receive(plain)):
        return None
    stream = TlsStream(plain, context)
    await stream.shake_hands(received)
    return stream


class Visitor:
    """A connection that has yet to be let in. `stream` is the encrypted one once there is that."""

    def __init__(self, stream: ByteStream) -> None:
        self.stream = stream
        self.frames = FrameReader()
        self.whence = f" from {stream.remote_host()}" if isinstance(stream, SocketStream) else ""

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
        return await hear(self.stream, self.frames, hellos)


class Greeter:
    """Takes one listener's visitors as far as their hello, and turns them away with a reason."""

    def __init__(self, credentials: Credentials, clock: Clock, admission: Admission) -> None:
        self._admission = admission
        self._credentials = credentials
        self._clock = clock
        self._logged: set[str] = set()
        self._forget_at_s = 0.0

    async def greet(self, visitor: Visitor, read: Callable[[Identity | None], Awaitable[H]]) -> H | None:
        """What `read` gives, which is told the identity that was shown. None if the visitor has been turned away."""
        identity = self._credentials.identity
        refusal = Unwelcome(f"no hello came within {HANDSHAKE_TIMEOUT_S:g} s")
        with self._admission.handshake() as crowded, self._clock.move_on_after(HANDSHAKE_TIMEOUT_S):
            try:
                if identity:
                    await visitor.secure(identity.native)
                return await read(identity)
            except (ProtocolError, TlsError) as error:
                refusal = Unwelcome(str(error))
            except Refused as refused:
                refusal = refused.unwelcome
        if not crowded.cancelled_caught:
            await self.refuse(visitor, refusal)
        return None

    async def refuse(self, visitor: Visitor, refusal: Unwelcome, *, quietly: bool = False) -> None:
        """A broker that is refused dials again and again, so each reason is logged once in a while."""
        if self._clock.now() >= self._forget_at_s:
            self._logged, self._forget_at_s = set(), self._clock.now() + _QUIET_S
        unheard = refusal.reason not in self._logged
        if unheard and not quietly and not refusal.passing and len(self._logged) < _MAX_LOGGED_REASONS:
            self._logged.add(refusal.reason)
            logger.warning("refused a connection%s: %s", visitor.whence, refusal.reason)
        await say_farewell(visitor.stream, self._clock, refusal)
