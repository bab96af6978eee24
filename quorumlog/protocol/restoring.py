"""The steps that fill a new partition from a backup, in their order. Each can be repeated."""

from typing import Annotated

from msgspec import Meta, Struct

from .limits import MAX_SOURCE_CHARACTERS, Count

MAX_STEP_BATCHES = 4096
MAX_STEP_SOURCES = 1000  # also of one Summary

SourceName = Annotated[str, Meta(min_length=1, max_length=MAX_SOURCE_CHARACTERS)]


class _Step(Struct, frozen=True, array_like=True):
    pass


class Begin(_Step, frozen=True, tag=1):
    """The partition must never have held a record. It takes no appends and serves no reads until Finish."""

    start: Count


class Batches(_Step, frozen=True, tag=2):
    """Batches as Fetch returned them. Each goes to the position in its header, past any condition or validator."""

    batches: Annotated[list[bytes], Meta(min_length=1, max_length=MAX_STEP_BATCHES)]


class Sources(_Step, frozen=True, tag=3):
    """Each source's last sequence, which outlives the batch that carried it. This never lowers a sequence."""

    sequences: Annotated[dict[SourceName, Count], Meta(max_length=MAX_STEP_SOURCES)]


class Finish(_Step, frozen=True, tag=4):
    end: Count


Step = Begin | Batches | Sources | Finish
