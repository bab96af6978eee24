"""TCP for asyncio and trio alike. It goes to the event loop only when the socket would block."""

import errno
import ipaddress
import os
import socket
from typing import Any

import anyio

from ...protocol.addresses import Address
from ...protocol.limits import KIB

# Small reads go through a buffer that is kept, since making a large one for each costs more than the copy.
_SMALL_BYTES = 32 * KIB


class SocketStream:
    """A ByteStream. Its owner closes it once no task is sending or receiving."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._space = memoryview(bytearray(_SMALL_BYTES))
        self._drained = True
        self._in_bulk = False

    def try_send(self, data: bytes, /) -> int:
        try:
            return self._socket.send(data)
        except OSError:  # full or broken: `send` waits out the one and reports the other
            return 0

    async def send(self, data: bytes, /) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self._socket.send(rest) :]
            except BlockingIOError:
                await anyio.wait_writable(self._socket)

    async def receive(self, max_bytes: int, /) -> bytes:
        room_bytes = max_bytes if self._in_bulk else min(max_bytes, _SMALL_BYTES)
        while True:
            if self._drained:
                await anyio.wait_readable(self._socket)
            else:
                await anyio.lowlevel.checkpoint()  # or a peer that keeps sending would keep the event loop
            try:
                if self._in_bulk:
                    data = self._socket.recv(room_bytes)
                else:
                    data = bytes(self._space[: self._socket.recv_into(self._space, room_bytes)])
            except BlockingIOError:
                self._drained = True
            else:
                self._drained, self._in_bulk = len(data) < room_bytes, len(data) >= _SMALL_BYTES
                return data

    def remote_host(self) -> str:
        try:
            return str(self._socket.getpeername()[0])
        except OSError:
            return "a host that has left"

    def close(self) -> None:
        self._socket.close()


async def connect_tcp(address: Address) -> SocketStream:
    *others, last = await _resolve(address)
    for family, target in others:
        try:
            return await _connect(family, target)
        except OSError:
            continue
    return await _connect(*last)


async def _resolve(address: Address) -> list[tuple[socket.AddressFamily, Any]]:
    try:
        ipaddress.ip_address(address.host)
    except ValueError:
        try:
            found: list[Any] = await anyio.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        except UnicodeError:
            raise OSError("that is not a host name") from None
    else:  # a number needs no look-up, and so no thread
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    return [(family, target) for family, _, _, _, target in found]


async def _connect(family: socket.AddressFamily, target: Any) -> SocketStream:
    plain = socket.socket(family, socket.SOCK_STREAM)
    try:
        plain.setblocking(False)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        code = plain.connect_ex(target)
        if code == errno.EINPROGRESS:
            await anyio.wait_writable(plain)
            code = plain.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        # Dialling a free local port again and again ends with the kernel joining the socket to itself.
        if code == 0 and plain.getsockname() == plain.getpeername():
            code = errno.ECONNREFUSED
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        plain.close()
        raise
    return SocketStream(plain)
