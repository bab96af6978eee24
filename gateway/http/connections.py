"""Hypercorn's trio worker, one connection at a time.

Its own `serve` ends every connection when one raises, and cannot be cancelled while a client does not read.
"""

import logging
import sys
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from starlette.types import ASGIApp

from ...protocol.limits import KIB

IDLE_S = 75.0  # longer than proxies keep a connection, so that none is closed as a request sets out on it
STALL_S = 60.0

_SEND_BYTES = 256 * KIB

logger = logging.getLogger(__name__)


class Connections:
    def __init__(self, app: ASGIApp) -> None:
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
        """Until the connection ends. Whatever it brings, this raises nothing."""
        try:
            async with trio.open_nursery() as tasks:
                tasks.start_soon(_close_when_cancelled, stream)
                watched = _WatchedStream(stream, tasks.cancel_scope)
                await TCPServer(self._app, self._config, self._context, {}, cast(Any, watched)).run()
                tasks.cancel_scope.cancel()
        except Exception as error:
            logger.warning("closed an HTTP connection: %r", error)

    async def close_when_idle(self) -> None:
        await self._context.terminated.set()


async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    """Hypercorn shields its sends, and only this ends one."""
    try:
        await trio.sleep_forever()
    finally:
        stream.socket.close()


class _WatchedStream:
    """Ends the connection's tasks as soon as the client has left or stalled. Hypercorn would keep them a while."""

    def __init__(self, stream: trio.SocketStream, tasks: trio.CancelScope) -> None:
        self.socket = stream.socket
        self.send_eof = stream.send_eof
        self._stream = stream
        self._tasks = tasks

    async def receive_some(self, max_bytes: int) -> bytes:
        data = b""
        try:
            data = await self._stream.receive_some(max_bytes)
            return data
        finally:
            if not data:
                self._tasks.cancel()

    async def send_all(self, data: bytes) -> None:
        try:
            for start in range(0, len(data), _SEND_BYTES):
                with trio.fail_after(STALL_S):
                    await self._stream.send_all(data[start : start + _SEND_BYTES])
        except (trio.TooSlowError, trio.BrokenResourceError):
            self._tasks.cancel()
            raise trio.BrokenResourceError from None

    async def aclose(self) -> None:
        self._tasks.cancel()  # with no checkpoint, which would hide the exception that hypercorn is closing for
