"""Every message, between brokers too, keeps its shape, and this version reads those of one that has added to it."""

from pathlib import Path

import pytest
from msgpack import packb, unpackb
from msgspec import ValidationError, inspect
from msgspec.msgpack import Decoder, encode

from quorumlog.protocol.batch import Options
from tests.fuzz.examples import examples_of

from .wire_shapes import lines, named_shapes

STRUCTS = [shape for shape in named_shapes() if isinstance(shape, inspect.StructType)]


def with_new_field(message):
    fields, new = unpackb(encode(message), strict_map_key=False), {"nested": [1, b"2", None]}
    return packb([*fields, new] if isinstance(fields, list) else fields | {"new": new})


def test_every_message_has_its_promised_shape():
    """A line of the file may only gain what "Later versions" in docs/protocol.md allows."""
    assert lines() == Path(__file__).with_name("wire_shapes.txt").read_text().splitlines()


def test_field_from_a_later_version_is_passed_over_at_any_depth():
    for shape in STRUCTS:
        if shape.cls is not Options:
            decoder = Decoder(shape.cls)
            message = examples_of(decoder)[0]
            assert encode(decoder.decode(with_new_field(message))) == encode(message), shape.cls


def test_option_from_a_later_version_is_refused():
    with pytest.raises(ValidationError, match="unknown field"):
        Decoder(Options).decode(with_new_field(Options()))
