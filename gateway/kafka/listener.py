"""Accepts Kafka clients, on the event loop of its broker or gateway. An error on one connection ends only that one."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial

import trio

from quorumlog.config.credentials import Credentials
from quorumlog.gateway.native.greeting import HANDSHAKE_TIMEOUT_S, accept_tls
from quorumlog.net.stream import ByteStream, TlsError
from quorumlog.protocol.errors import ProtocolError, Unauthenticated, Unavailable

from .connection import KafkaConnection
from .frames import SMALL_BYTES
from .session import KafkaService, KafkaSession

_DRAIN_S = 0.25
_QUIET_S = 10.0  # a client that is refused dials again and again, so a reason is not logged again for this long
_MAX_LOGGED_REASONS = 100

logger = logging.getLogger(__name__)


class KafkaListener:
    """Keep `run` going in a task. It serves each connection on a task of its own."""

    def __init__(
        self, service: KafkaService, accept: Callable[[], Awaitable[ByteStream]], credentials: Credentials
    ) -> None:
        self._service = service
        self._accept = accept
        self._credentials = credentials
        self._logged: set[str] = set()

    async def run(self) -> None:
        async with trio.open_nursery() as tasks:
            while True:
                tasks.start_soon(self._serve_connection, await self._accept())

    async def _serve_connection(self, stream: ByteStream) -> None:
        session = KafkaSession(self._service)
        with closing(stream):
            try:
                with closing(session):
                    await self._serve(stream, session)
            except* (ProtocolError, TlsError, Unavailable) as errors:
                self._log(str(_first(errors)))
                if session.close_reason is not None:
                    await self._drain(stream)
            except* OSError:
                pass
            except* Exception:
                logger.exception("a Kafka client's connection failed")

    async def _serve(self, plain: ByteStream, session: KafkaSession) -> None:
        async with trio.open_nursery() as tasks:
            tasks.start_soon(self._await_admission, session, tasks.cancel_scope)
            stream = await self._secure(plain)
            with suppress(Unauthenticated):  # it must then show a token
                session.admit(await self._service.admit(None))
            await KafkaConnection(stream, session).run()

    async def _secure(self, plain: ByteStream) -> ByteStream:
        if (identity := self._credentials.identity) is None:
            return plain
        if (stream := await accept_tls(plain, identity.public)) is None:
            raise ProtocolError("this port speaks only TLS: set security.protocol to SASL_SSL, or to SSL")
        return stream

    def _log(self, reason: str) -> None:
        if reason not in self._logged and len(self._logged) < _MAX_LOGGED_REASONS:
            logger.warning("closed a Kafka client's connection: %s", reason)
            self._logged.add(reason)
            clock = self._service.clock
            clock.call_at(clock.now() + _QUIET_S, partial(self._logged.remove, reason))

    async def _await_admission(self, session: KafkaSession, connection: trio.CancelScope) -> None:
        """Close the connection if TLS and SASL do not finish in time."""
        service = self._service
        with service.limits.admission.handshake(), service.clock.move_on_after(HANDSHAKE_TIMEOUT_S):
            await session.admitted.wait()
            return
        self._log("it did not finish TLS and SASL in time")
        connection.cancel()

    async def _drain(self, stream: ByteStream) -> None:
        """Closing a socket with unread bytes resets it, and the last response would be lost."""
        with self._service.clock.move_on_after(_DRAIN_S), suppress(OSError):
            while await stream.receive(SMALL_BYTES):
                pass


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
