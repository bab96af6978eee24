"""One of the three processes of the stripped log. Its arguments are its file and the sockets that it inherits.

A log is lines of bytes. There is no election, checksum, index, retry or recovery: only the system calls that it takes
to have each line on a majority of disks before it is acknowledged.
"""

import mmap
import os
import select
import socket
import struct
import sys
from collections import deque
from typing import NamedTuple

ACK = struct.Struct("<Q")  # how many of the bytes received on this connection are durable
WRITER, READER = b"w", b"r"  # a client's first byte
READY = b"!"

_BLOCK_BYTES = 4096
_BUFFER_BYTES = 8 << 20
_STREAMING_BYTES = 32 << 10  # after a read of this much, more is likely to be waiting
_PREWRITTEN_BYTES = 4 * _BUFFER_BYTES
_ALLOCATION_BYTES = 64 << 20


class Log:
    """Written the fastest way that Linux has: one call that also syncs, past the page cache, into reserved blocks."""

    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_CREAT | os.O_WRONLY | os.O_DIRECT | os.O_DSYNC)
        # Aligned, as O_DIRECT needs. It starts with what the file's last block holds, since that is written again.
        self._buffer = memoryview(mmap.mmap(-1, _BUFFER_BYTES))
        self.synced_bytes = self.end_bytes = 0
        self._start_bytes = 0  # where the buffer lies in the file
        # Blocks that have been written once, as a recycled segment's have, need no change to the file system's journal.
        for offset in range(0, _PREWRITTEN_BYTES, _BUFFER_BYTES):
            os.pwrite(self._file, self._buffer, offset)
        self._allocated_bytes = _PREWRITTEN_BYTES

    def receive(self, source: socket.socket) -> int:
        """Take all that is waiting, or as much as there is room for. Zero means that the other end has closed."""
        before_bytes = self.end_bytes
        size = source.recv_into(self._room())
        self.end_bytes += size
        while size >= _STREAMING_BYTES and self._room():
            try:
                size = source.recv_into(self._room(), 0, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            self.end_bytes += size
        return self.end_bytes - before_bytes

    def unsynced(self) -> memoryview:
        return self._buffer[self.synced_bytes - self._start_bytes : self.end_bytes - self._start_bytes]

    def sync(self) -> None:
        if self.end_bytes > self._allocated_bytes:
            os.posix_fallocate(self._file, self._allocated_bytes, _ALLOCATION_BYTES)
            self._allocated_bytes += _ALLOCATION_BYTES
        size = self.end_bytes - self._start_bytes
        whole, padded = size - size % _BLOCK_BYTES, size + -size % _BLOCK_BYTES
        self._buffer[size:padded] = bytes(padded - size)
        if os.pwrite(self._file, self._buffer[:padded], self._start_bytes) != padded:
            raise OSError("the disk took only part of a write")
        self._buffer[: size - whole] = self._buffer[whole:size]
        self._start_bytes += whole
        self.synced_bytes = self.end_bytes

    def _room(self) -> memoryview:
        return self._buffer[self.end_bytes - self._start_bytes :]


class Write(NamedTuple):
    """What one sync covered, until a follower has it too."""

    end_bytes: int
    acks: list[tuple[socket.socket, bytes]]
    lines: bytes  # empty unless a reader waits for them


class Leader:
    def __init__(self, path: str, listener: socket.socket, followers: list[socket.socket]) -> None:
        self._path = path
        self._log = Log(path)
        self._listener = listener
        self._followers = followers
        self._received_bytes: dict[socket.socket, int] = {}  # from each writer
        self._readers: list[socket.socket] = []
        self._new_readers: list[socket.socket] = []
        self._uncommitted: deque[Write] = deque()
        self._sockets: dict[int, socket.socket] = {}
        self._poll = select.epoll()
        for each in (listener, *followers):
            self._watch(each)

    def run(self) -> None:
        while True:
            writers = []
            for number, _ in self._poll.poll():
                ready = self._sockets[number]
                if ready in self._followers:
                    self._commit(*ACK.unpack(ready.recv(512 * ACK.size)[-ACK.size :]))
                elif ready is self._listener:
                    self._accept()
                else:
                    writers.append(ready)
            if writers:
                self._append(writers)
            while self._new_readers and not self._uncommitted:
                self._catch_up(self._new_readers.pop())

    def _append(self, writers: list[socket.socket]) -> None:
        """Writers that share a log send a small line at a time, which loopback never splits, so lines do not mix."""
        acks = []
        for writer in writers:
            if size := self._log.receive(writer):
                self._received_bytes[writer] += size
                acks.append((writer, ACK.pack(self._received_bytes[writer])))
            else:
                self._poll.unregister(writer)
        if lines := self._log.unsynced():
            for follower in self._followers:
                follower.sendall(lines)
            self._uncommitted.append(Write(self._log.end_bytes, acks, bytes(lines) if self._readers else b""))
            self._log.sync()

    def _commit(self, follower_bytes: int) -> None:
        """The leader has synced each of these writes already, so either follower makes a majority."""
        while self._uncommitted and self._uncommitted[0].end_bytes <= follower_bytes:
            write = self._uncommitted.popleft()
            for reader in self._readers:
                reader.sendall(write.lines)
            for writer, ack in write.acks:
                writer.sendall(ack)

    def _accept(self) -> None:
        client, _ = self._listener.accept()
        if client.recv(1) == WRITER:
            self._received_bytes[client] = 0
            self._watch(client)
        else:
            self._new_readers.append(client)

    def _catch_up(self, reader: socket.socket) -> None:
        if self._log.synced_bytes:
            with open(self._path, "rb") as file:
                reader.sendfile(file, 0, self._log.synced_bytes)
        self._readers.append(reader)

    def _watch(self, each: socket.socket) -> None:
        self._sockets[each.fileno()] = each
        self._poll.register(each, select.EPOLLIN)


def follow(log: Log, leader: socket.socket) -> None:
    while log.receive(leader):
        log.sync()
        leader.sendall(ACK.pack(log.synced_bytes))


def main(path: str, *numbers: str) -> None:
    first, *followers = (socket.socket(fileno=int(number)) for number in numbers)
    if followers:
        leader = Leader(path, first, followers)
        os.write(sys.stdout.fileno(), READY)
        leader.run()
    else:
        log = Log(path)
        os.write(sys.stdout.fileno(), READY)
        follow(log, first)


if __name__ == "__main__":
    main(*sys.argv[1:])
