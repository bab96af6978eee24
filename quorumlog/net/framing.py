"""Frames on a byte stream: length, CRC32C, then one MessagePack value. Bytes in, messages out, and no I/O."""

import struct
from collections.abc import Iterator
from typing import TypeVar

import msgspec
from fastcrc import crc32

from quorumlog.protocol.errors import ProtocolError
from quorumlog.protocol.limits import MAX_FRAME_BYTES

T = TypeVar("T")

_HEADER = struct.Struct("<II")
_HEAD_BYTES = 16
_BAD_CHECKSUM = "a frame fails its checksum"
_HEADER_BYTES = _HEADER.size
_BLANK_HEADER = bytes(_HEADER_BYTES)
_encode_into = msgspec.msgpack.Encoder().encode_into


def append_frame(buffer: bytearray, message: object) -> int:
    """Encode the message in place, so that a large one is copied only once. Returns the frame's size."""
    start = len(buffer)
    buffer += _BLANK_HEADER
    try:
        _encode_into(message, buffer, -1)
    except BaseException:
        del buffer[start:]
        raise
    with memoryview(buffer)[start + _HEADER_BYTES :] as body:
        length = len(body)
        _HEADER.pack_into(buffer, start, length, crc32.iscsi(body))
    return _HEADER_BYTES + length


def encode_frame(message: object) -> bytearray:
    append_frame(frame := bytearray(), message)
    return frame


class FrameReader:
    """Feed it what arrives; take whole frames out. An oversized frame is refused on its header, before it is stored."""

    def __init__(self) -> None:
        self.last_frame_bytes = 0
        self._data = b""
        self._offset = 0
        self._pending: list[bytes] = []  # joined to `_data` once, when the frame that is being read is whole
        self._held_bytes = 0
        self._needed_bytes = _HEADER_BYTES

    @property
    def mid_frame(self) -> bool:
        return self._held_bytes > 0

    @property
    def awaited_bytes(self) -> int:
        """After `next` has given None: the size of the unfinished frame, as far as that is known."""
        return self._needed_bytes

    @property
    def missing_bytes(self) -> int:
        return self._needed_bytes - self._held_bytes

    def feed(self, data: bytes) -> None:
        if self._held_bytes:
            self._pending.append(data)
        else:
            self._data = data
        self._held_bytes += len(data)

    def next(self, decoder: msgspec.msgpack.Decoder[T], max_bytes: int = MAX_FRAME_BYTES) -> T | None:
        """The next message, or None until more bytes have been fed."""
        if self._held_bytes < self._needed_bytes:
            if self._offset:
                self._drop_consumed()
            return None
        if self._pending:
            rest = self._data[self._offset :]
            self._data = b"".join([rest, *self._pending] if rest else self._pending)
            self._offset = 0
            self._pending.clear()
        length, checksum = _HEADER.unpack_from(self._data, self._offset)
        if length > max_bytes:
            raise ProtocolError(f"a frame of {length:,} bytes is over the limit of {max_bytes:,}")
        size = _HEADER_BYTES + length
        if self._held_bytes < size:
            self._needed_bytes = size
            self._drop_consumed()
            return None
        body = memoryview(self._data)[self._offset + _HEADER_BYTES : self._offset + size]
        self._offset += size
        self._held_bytes -= size
        self._needed_bytes, self.last_frame_bytes = _HEADER_BYTES, size
        if self._offset == len(self._data):
            self._data, self._offset = b"", 0
        if crc32.iscsi(body) != checksum:
            raise ProtocolError(_BAD_CHECKSUM)
        try:
            return decoder.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"a frame does not hold a known message: {error}") from None

    def drain(self, decoder: msgspec.msgpack.Decoder[T]) -> Iterator[T]:
        while (message := self.next(decoder)) is not None:
            yield message

    def skip(self) -> "SkippedFrame":
        """Stop buffering the unfinished frame, whose header has arrived. Feed its remaining bytes to the result."""
        data = b"".join([self._data[self._offset :], *self._pending])
        self.discard()
        skipped = SkippedFrame(*_HEADER.unpack_from(data))
        skipped.feed(data[_HEADER_BYTES:])
        return skipped

    def discard(self) -> None:
        self._data, self._offset, self._pending = b"", 0, []
        self._held_bytes, self._needed_bytes = 0, _HEADER_BYTES

    def _drop_consumed(self) -> None:
        """Free the frames that have been read, or one byte of the next would keep a large one in memory."""
        self._data, self._offset = self._data[self._offset :], 0


class SkippedFrame:
    """A frame that there is no room for. It is checked as it passes, and only its first bytes are kept, in `head`."""

    def __init__(self, length: int, checksum: int) -> None:
        self.head = b""
        self.missing_bytes = length
        self._checksum = checksum
        self._so_far = crc32.iscsi(b"")

    def feed(self, data: bytes) -> None:
        """At most `missing_bytes`."""
        self.head += data[: _HEAD_BYTES - len(self.head)]
        self.missing_bytes -= len(data)
        self._so_far = crc32.iscsi(data, self._so_far)
        if not self.missing_bytes and self._so_far != self._checksum:
            raise ProtocolError(_BAD_CHECKSUM)
