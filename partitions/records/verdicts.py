"""Which records a leader accepts: those that pass the user's validator, with their keys on the right partition."""

import logging
from collections.abc import Iterator, Sequence

from quorumlog.protocol.batch import Kind
from quorumlog.protocol.columns import Columns
from quorumlog.protocol.partitioner import partition_for_key, partitions_of_keys
from quorumlog.protocol.records import Record
from quorumlog.protocol.text import printable_lines
from quorumlog.protocol.validation import Batch, EntryValidator, ValidationResult, Verdict

MAX_REASON_CHARACTERS = 1000
_CALLS_AT_ONCE = 16  # of the validator, before heartbeats and other partitions get a turn
_KINDS = {Verdict.OK: Kind.RECORDS, Verdict.SKIP: Kind.SKIPPED, Verdict.ERROR: Kind.REJECTED}
_ACCEPTED = Kind.RECORDS, ""

logger = logging.getLogger(__name__)


class BatchValidator:
    """`keyed_partitions` is the topic's number of partitions if it indexes its keys, and otherwise 1."""

    def __init__(self, topic: str, partition: int, validator: EntryValidator | None, keyed_partitions: int) -> None:
        self.topic = topic
        self.partition = partition
        self._validator = validator
        self._keyed_partitions = keyed_partitions
        self._warned = False

    def verdict(
        self, records: bytes | list[Record], keys: Sequence[bytes | None], *, merged: bool = False
    ) -> tuple[Kind, str]:
        """One verdict on all of the records together.

        A `merged` batch holds several append calls, each owed its own verdict. UNMERGED has them sent one by one.
        """
        if self._keyed_partitions > 1 and (problem := self._misplaced(keys)):
            return (Kind.UNMERGED, "") if merged else (Kind.REJECTED, problem)
        if self._validator is None:
            return _ACCEPTED
        if merged:
            return Kind.UNMERGED, ""
        try:
            result = self._validator(Batch(self.topic, self.partition, records))
        except (Exception, SystemExit) as error:
            logger.debug("the validator raised an exception", exc_info=True)
            return Kind.REJECTED, f"the validator raised {error!r}"
        match result:
            case ValidationResult(Verdict() as verdict, str() as reason):
                return _KINDS[verdict], reason if verdict is Verdict.ERROR else ""
        return Kind.REJECTED, f"the validator returned {type(result).__name__}, and not a proper ValidationResult"

    def _misplaced(self, keys: Sequence[bytes | None]) -> str | None:
        """A key is read and versioned on its own partition, so a record elsewhere would be missing from its history."""
        if partitions_of_keys({key for key in keys if key is not None}, self._keyed_partitions) <= {self.partition}:
            return None
        for key in dict.fromkeys(keys):
            if key is not None and (home := partition_for_key(key, self._keyed_partitions)) != self.partition:
                cure = (
                    f"topic {self.topic} indexes its keys, so murmur2 must pick the partition: name none, and give"
                    " kcat, confluent-kafka or another client of librdkafka partitioner=murmur2_random"
                )
                if not self._warned:  # some of Kafka's clients do not show the reason for a rejection
                    self._warned = True
                    logger.warning("refused a key on the wrong partition; %s", cure)
                return f"key {key[:100]!r} belongs on partition {home}, not {self.partition}; {cure}"
        return None


class Sifting:
    """Finds the records that made a batch fail. A record is skipped or rejected only when it is judged alone.

    It judges a run of records at a time, from the first. A run that passes is kept, and the next is twice as long;
    one that fails is halved. So a few bad records cost a few calls each, and at worst two a record.
    """

    def __init__(
        self, validator: BatchValidator, columns: Columns, first_position: int, verdict: tuple[Kind, str]
    ) -> None:
        self.columns = columns
        self.kept: list[bool] = []  # for each record, up to the first that is rejected
        self.reason: str | None = None  # of that rejection
        self._steps = self._sift(validator, first_position, verdict)

    def advance(self) -> tuple[bool, int]:
        """Do a little more. Returns whether it has finished, and how many records the validator was shown."""
        lengths = [length for _, length in zip(range(_CALLS_AT_ONCE), self._steps, strict=False)]
        return len(lengths) < _CALLS_AT_ONCE, sum(lengths)

    def _sift(self, validator: BatchValidator, position: int, verdict: tuple[Kind, str]) -> Iterator[int]:
        count = length = len(self.columns.values)
        while True:
            kind, reason = verdict
            if kind is Kind.RECORDS:
                self.kept += [True] * length
                position, length = position + length, 2 * length
            elif length > 1:
                length //= 2
            elif kind is Kind.SKIPPED:
                self.kept.append(False)
            else:
                self.reason = printable_reason(reason)
                return
            start = len(self.kept)
            if not (length := min(length, count - start)):
                return
            run = self.columns.part(start, start + length)
            verdict = validator.verdict(list(run.records(validator.topic, validator.partition, position)), run.keys)
            yield length


def printable_reason(reason: str) -> str:
    """A reason often quotes a record, and any client may print it on a terminal."""
    return printable_lines(reason[:MAX_REASON_CHARACTERS])
