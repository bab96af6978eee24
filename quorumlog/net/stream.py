"""The byte stream that every connection runs on. TCP, TLS and the simulator's network each implement it."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Protocol, runtime_checkable

from quorumlog.protocol.addresses import Address
from quorumlog.protocol.limits import MIB

Bytes = bytes | bytearray | memoryview
# Is given the bytes that have arrived, or none at the end of the stream. Returns how many it wants next, or 0 to stop.
Receiver = Callable[[bytes], int]


class ByteStream(Protocol):
    """A connection's bytes. Both directions raise OSError when it fails."""

    async def send(self, data: Bytes, /) -> None: ...

    async def receive(self, max_bytes: int, /) -> bytes:
        """Empty once the other end has closed."""

    def close(self) -> None: ...


@runtime_checkable
class EagerStream(Protocol):
    """A ByteStream may offer this too, which saves each call a turn of the event loop."""

    def try_send(self, data: Bytes, /) -> int:
        """Send what fits without waiting, and say how many bytes that was. Never raises."""


@runtime_checkable
class PushingStream(Protocol):
    """A ByteStream may offer this too, which saves each read a switch of tasks."""

    async def push(self, receiver: Receiver, max_bytes: int, /) -> None:
        """Do what `receive_into` does, but call the receiver from wherever the bytes arrive."""


Connect = Callable[[Address], Awaitable[ByteStream]]
# Bounds one round trip of a dial, and raises TimeoutError. A dial takes several, so one bound on them all would shut
# out a broker that is healthy but far away.
TimeoutScope = Callable[[], AbstractContextManager[None]]


class TlsError(OSError):
    """TLS itself has refused. Unlike other failures of a connection, this would happen again."""


async def receive(stream: ByteStream) -> bytes:
    """The next bytes. Raises ConnectionResetError once the other end has closed."""
    if data := await stream.receive(MIB):
        return data
    raise ConnectionResetError("the broker closed it")


async def receive_into(stream: ByteStream, receiver: Receiver, max_bytes: int) -> None:
    """Pass what arrives to the receiver until it stops or raises. The first read is of at most `max_bytes`."""
    if isinstance(stream, PushingStream):
        await stream.push(receiver, max_bytes)
    else:
        while max_bytes:
            max_bytes = receiver(await stream.receive(max_bytes))
