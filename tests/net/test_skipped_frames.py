"""Passing over a frame that there is no room for."""

import pytest
from msgspec.msgpack import Decoder

from quorumlog.net.framing import FrameReader, encode_frame
from quorumlog.protocol.errors import ProtocolError

TEXTS = Decoder(str)
FRAME = encode_frame("x" * 40)


def skip_from(offset):
    frames = FrameReader()
    frames.feed(encode_frame("before") + FRAME[:offset])
    assert list(frames.drain(TEXTS)) == ["before"]
    assert (frames.awaited_bytes, frames.missing_bytes) == (len(FRAME), len(FRAME) - offset)
    return frames, frames.skip()


def test_frame_can_be_passed_over_from_any_byte_after_its_header():
    for offset in range(8, len(FRAME)):
        frames, skipped = skip_from(offset)
        for byte in FRAME[offset:]:
            skipped.feed(bytes([byte]))
        assert (skipped.head, skipped.missing_bytes) == (FRAME[8:24], 0)
        frames.feed(encode_frame("after"))
        assert list(frames.drain(TEXTS)) == ["after"]


def test_frame_that_is_passed_over_is_still_checked():
    with pytest.raises(ProtocolError, match="checksum"):
        skip_from(10)[1].feed(FRAME[10:-1] + b"y")
