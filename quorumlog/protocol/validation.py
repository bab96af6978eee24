"""The EntryValidator hook: a user's check that the leader runs on each batch, before appending it."""

from collections.abc import Callable
from enum import Enum
from typing import ClassVar

from msgspec import Struct

from .batch import read_batch
from .records import Record


class Batch:
    """A read-only view of records that are about to be appended: a whole batch, or a part of one."""

    __slots__ = ("_batch", "_partition", "_topic")

    def __init__(self, topic: str, partition: int, batch: bytes | list[Record]) -> None:
        self._topic = topic
        self._partition = partition
        self._batch = batch

    @property
    def topic(self) -> str:
        return self._topic

    @property
    def partition(self) -> int:
        return self._partition

    def records(self) -> list[Record]:
        """The records, at the positions that they will get if the batch is accepted."""
        batch = self._batch
        return list(batch if isinstance(batch, list) else read_batch(batch, self._topic, self._partition))


class Verdict(Enum):
    OK = "ok"
    SKIP = "skip"
    ERROR = "error"


class ValidationResult(Struct, frozen=True):
    """`OK` appends the batch, `SKIP` drops it and tells the client, and `error(why)` rejects it."""

    _verdict: Verdict
    _reason: str = ""

    OK: ClassVar["ValidationResult"]
    SKIP: ClassVar["ValidationResult"]

    @classmethod
    def error(cls, reason: str) -> "ValidationResult":
        return cls(Verdict.ERROR, str(reason))


ValidationResult.OK = ValidationResult(Verdict.OK)
ValidationResult.SKIP = ValidationResult(Verdict.SKIP)

EntryValidator = Callable[[Batch], ValidationResult]
