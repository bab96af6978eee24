"""Runs hypercorn's trio worker separately for each connection.

Hypercorn's own `serve` ends every connection when one raises, and cannot be cancelled while a client does not read.
"""

import logging
import socket
import ssl
import sys
from contextlib import suppress
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from starlette.types import ASGIApp

from quorumlog.config.credentials import Credentials
from quorumlog.gateway.native.greeting import HANDSHAKE_TIMEOUT_S
from quorumlog.net.handshake import opens_tls
from quorumlog.protocol.limits import KIB

from .errors import ErrorCode, HttpRefusal, error_response
from .memory import COPIES, HttpMemory

IDLE_S = 75.0  # longer than proxies keep a connection, so that none is closed just as a request is sent on it
STALL_S = 60.0

_SEND_BYTES = 256 * KIB
_PLAIN_REFUSAL = (
    b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
)

logger = logging.getLogger(__name__)


class Connections:
    """Serves accepted sockets with hypercorn, and isolates each from the errors of the others."""

    def __init__(self, app: ASGIApp, credentials: Credentials, memory: HttpMemory) -> None:
        self._memory = memory
        self._credentials = credentials
        self._app = ASGIWrapper(cast(Any, app))
        self._context = WorkerContext(max_requests=None)
        self._config = Config.from_mapping(
            errorlog=logger,
            include_server_header=False,
            keep_alive_timeout=IDLE_S,
            keep_alive_max_requests=sys.maxsize,
            h11_max_incomplete_size=256 * KIB,  # room for the longest key that can be read, escaped
        )

    async def serve(self, stream: trio.SocketStream) -> None:
        """Serve the connection until it ends. Never raises."""
        try:
            async with trio.open_nursery() as tasks:
                tasks.start_soon(_close_when_cancelled, stream)
                identity = self._credentials.identity
                if transport := await _secure(stream, identity.public) if identity else stream:
                    watched = _WatchedStream(stream, transport, tasks.cancel_scope, self._memory)
                    await TCPServer(self._app, self._config, self._context, {}, cast(Any, watched)).run()
                tasks.cancel_scope.cancel()
        except Exception as error:
            logger.warning("closed an HTTP connection: %r", error)

    async def close_when_idle(self) -> None:
        await self._context.terminated.set()


async def _secure(plain: trio.SocketStream, context: ssl.SSLContext) -> trio.abc.Stream | None:
    """Do the TLS handshake. Returns None if the client has left, or sent plaintext and has been told to use TLS."""
    with trio.move_on_after(HANDSHAKE_TIMEOUT_S), suppress(trio.BrokenResourceError, OSError):
        if opens_tls(await plain.socket.recv(2, socket.MSG_PEEK)):
            stream = trio.SSLStream(plain, context, server_side=True, https_compatible=True)
            await stream.do_handshake()
            return stream
        body = error_response(HttpRefusal(ErrorCode.BAD_REQUEST, "this port speaks only TLS: use https://")).body
        await plain.send_all(_PLAIN_REFUSAL % (len(body), body))
        await plain.send_eof()
        while await plain.receive_some():  # or the close would reset the connection, and lose the reason
            pass
    return None


async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    """Hypercorn shields its sends from cancellation, so only closing the socket can end one."""
    try:
        await trio.sleep_forever()
    finally:
        stream.socket.close()


class _WatchedStream:
    """Ends the connection's tasks as soon as the client has left or stalled. Hypercorn would keep them a while."""

    def __init__(
        self, plain: trio.SocketStream, stream: trio.abc.Stream, tasks: trio.CancelScope, memory: HttpMemory
    ) -> None:
        self._memory = memory
        self.socket = plain.socket
        self.send_eof = plain.send_eof
        self._stream = stream
        self._tasks = tasks

    async def receive_some(self, max_bytes: int) -> bytes:
        data = b""
        try:
            data = bytes(await self._stream.receive_some(max_bytes))
            return data
        finally:
            if not data:
                self._tasks.cancel()

    async def send_all(self, data: bytes) -> None:
        pool = self._memory.answers
        pool.take(COPIES * len(data))
        try:
            with self._memory.watching(pool) as transfer:
                for start in range(0, len(data), _SEND_BYTES):
                    with trio.fail_after(STALL_S):
                        await self._stream.send_all(data[start : start + _SEND_BYTES])
                    transfer.checks = 0
        except (trio.TooSlowError, trio.BrokenResourceError):
            self._tasks.cancel()
            raise trio.BrokenResourceError from None
        finally:
            pool.give(COPIES * len(data))

    async def aclose(self) -> None:
        self._tasks.cancel()  # with no checkpoint, which would hide the exception that hypercorn is closing for
