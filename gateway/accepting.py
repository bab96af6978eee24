"""Takes connections from a listening socket, for every listener."""

import logging
import socket

import trio

_PAUSE_S = 0.1

logger = logging.getLogger(__name__)


async def next_connection(listening: socket.socket) -> socket.socket:
    """Neither socket blocks. No failure ends a listener."""
    while True:
        await trio.lowlevel.wait_readable(listening)
        try:
            connected, _ = listening.accept()
        except (BlockingIOError, ConnectionAbortedError):
            continue
        except OSError as error:  # such as too many open files, which passes when a connection closes
            logger.error("cannot accept a connection: %s", error)
            await trio.sleep(_PAUSE_S)
            continue
        try:
            connected.setblocking(False)
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except OSError:  # it has been reset already
            connected.close()
        else:
            return connected
