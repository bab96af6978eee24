"""The half of a consumer that runs on the caller's thread: it decodes records, and tracks which are processed."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from hashlib import sha256

from quorumlog.client.arguments import number
from quorumlog.client.reading.decoding import CHUNK_BYTES
from quorumlog.client.routing.scheduler import Callback, Start
from quorumlog.protocol.batch import Envelope
from quorumlog.protocol.epochs import epoch_at, split_incarnation
from quorumlog.protocol.errors import Unavailable
from quorumlog.protocol.limits import MIB
from quorumlog.protocol.records import Record

from .fetcher import AssignedPartition
from .member import CONSUMER_CLOSED, GroupMember
from .owned_partitions import Targets, lost

MAX_GATHERED_BYTES = 64 * MIB  # a batch stops waiting for more records at about this size
_NAME_CHARACTERS = 80  # of a group's and of a topic's name, so that a source's stays within its limit


class _Chunk:
    """Decoded records of one partition, with the positions from `first` up to `end`."""

    __slots__ = ("end", "first", "partition", "records", "size_bytes")

    def __init__(self, partition: AssignedPartition, first: int) -> None:
        self.partition = partition
        self.first = self.end = first
        self.records: list[Record] = []
        self.size_bytes = 0


class ConsumerBuffer:
    """Hands records to the application. Those last handed out are "in hand" until it asks for more.

    A chunk stays here until its records are done, and the partition's positions say which come next. Nothing is removed
    at the moment of handing out, so Ctrl-C at any point skips no record.
    """

    def __init__(self, member: GroupMember, post: Callable[[Callback], None], now: Callable[[], float]) -> None:
        self._member = member
        self._fetcher = member.fetcher
        self._post = post
        self._now = now
        self._chunks: deque[_Chunk] = deque()
        self._current: _Chunk | None = None  # where the one record in hand came from
        self._in_hand: dict[AssignedPartition, None] = {}
        self._served: dict[int, AssignedPartition] = {}  # by number, the last assignment to hand out a record
        self._committing: Targets = {}
        self._seen = 0
        self._due_s = math.inf  # when the records that are waiting go out, however few

    def step(self) -> Record | None:
        """The fast path: the next record, if it is in the same chunk as the one in hand. Otherwise use `take`."""
        chunk = self._current
        if chunk is None or self._fetcher.halted or self._fetcher.paused:
            return None
        partition = chunk.partition
        partition.done = position = partition.handed
        if position < chunk.end:
            partition.handed = position + 1
            if partition.active:
                return chunk.records[position - chunk.first]
            partition.handed = position
        return None

    def finish(self) -> None:
        """Mark the records in hand as done, so that they may be committed."""
        for partition in self._in_hand:
            partition.done = partition.handed
        self._clear_in_hand()

    def rewind(self) -> None:
        """The records in hand were not processed, so hand them out again."""
        for partition in self._in_hand:
            partition.handed = partition.done
        self._clear_in_hand()

    def take(self, max_records: int, max_wait_s: float) -> list[Record] | None:
        """The next records: empty at the end, and None if the caller must wait for `more`. Call `finish` first."""
        fetcher = self._fetcher
        while True:
            self._seen = fetcher.changes  # read first, so that no later change is slept through
            if fetcher.halted:
                return []
            if fetcher.paused and not fetcher.over:
                self._due_s = math.inf
                return None
            chunks, full = self._gather(max_records)
            exhausted = (fetcher.over or fetcher.at_end) and not fetcher.slices
            if not chunks:
                self._due_s = math.inf
                if exhausted and fetcher.error:
                    raise fetcher.error
                if not exhausted:
                    return None
                fetcher.halted = True
                return []
            if max_wait_s and not full and not exhausted:
                self._due_s = min(self._due_s, self._now() + max_wait_s)
                if self._now() < self._due_s:
                    return None
            self._due_s = math.inf
            if records := self._take_from(chunks, max_records):
                return records

    def more(self) -> Start[None]:
        return partial(self._fetcher.changed, self._seen, self._due_s)

    def commit(self, record: Record | None) -> Start[None]:
        """Count everything handed out as done, or one partition's records up to this one."""
        if self._member.left:
            raise RuntimeError(CONSUMER_CLOSED)
        if record is None:
            targets = {it: it.handed for it in list(self._served.values()) if not it.loss_reported}
            self._current, self._committing = None, targets
        else:
            targets = {self._partition_to_commit(record): record.position + 1}
        for partition, position in targets.items():
            partition.done = max(partition.done, position)
        return partial(self._member.owned.commit, targets)

    def source(self, record: Record, output: int) -> str:
        """A source name for a record's outputs.

        The name changes whenever the input's positions start again: a new topic, a forced recovery or a group reset. So
        under one name a position repeats only if the same record is delivered again.
        """
        if not isinstance(record, Record):
            raise TypeError(f"source takes a Record, not {type(record).__name__}")
        if (lineage := self._partition_of(record).lineage) is None:
            raise Unavailable(
                "a source's name must change when the group is reset, which a broker or gateway of 0.1.0 does not tell:"
                " upgrade every broker and gateway"
            )
        group, reset = self._member.config.group, lineage.reset
        if len(group) > _NAME_CHARACTERS:
            group = group[: _NAME_CHARACTERS - 16] + sha256(group.encode()).hexdigest()[:16]
        stream = f"{group}/{record.topic[:_NAME_CHARACTERS]}/{record.partition}/{number('output', output)}"
        return f"{stream}/{record.incarnation}/{reset:x}" if reset else f"{stream}/{record.incarnation}"

    def _partition_to_commit(self, record: Record) -> AssignedPartition:
        if not isinstance(record, Record):
            raise TypeError(f"commit takes a Record or nothing, not {type(record).__name__}")
        partition = self._partition_of(record)
        # The member may have lost the partition and got it back, at an earlier position or after a forced recovery.
        _, epoch = split_incarnation(record.incarnation)
        if record.position >= partition.handed or epoch != epoch_at(partition.cuts, record.position):
            raise lost(self._member.config, [record.partition])
        return partition

    def _partition_of(self, record: Record) -> AssignedPartition:
        partition = self._served.get(record.partition)
        if partition is None or record.topic != self._member.config.topic:
            raise ValueError(f"this consumer has had no records of {record.topic}/{record.partition}")
        return partition

    def _clear_in_hand(self) -> None:
        self._current = None
        if not all(partition.active for partition in self._in_hand):
            self._post(self._member.owned.maybe_commit)
        self._in_hand.clear()
        # Every commit raises PartitionLost for a lost partition, until the application asks for records after one.
        for partition in self._committing:
            partition.loss_reported = not partition.held
        self._committing = {}

    def _gather(self, max_records: int) -> tuple[list[_Chunk], bool]:
        """The chunks that have the next records, and whether these make a full batch."""
        chunks = self._chunks
        while chunks and (not chunks[0].partition.active or chunks[0].partition.done >= chunks[0].end):
            chunks.popleft()
        gathered: list[_Chunk] = []
        index = count = size_bytes = 0
        while count < max_records and size_bytes < MAX_GATHERED_BYTES:
            if index < len(chunks):
                chunk = chunks[index]
                index += 1
                if chunk.partition.active and (waiting := chunk.end - max(chunk.first, chunk.partition.handed)) > 0:
                    gathered.append(chunk)
                    count += waiting
                    size_bytes += chunk.size_bytes
            elif self._fetcher.slices:
                self._decode()
            else:
                return gathered, False
        return gathered, True

    def _take_from(self, chunks: list[_Chunk], max_records: int) -> list[Record]:
        records: list[Record] = []
        for chunk in chunks:
            partition, before = chunk.partition, chunk.partition.handed
            start = max(chunk.first, before)
            end = min(chunk.end, start + max_records - len(records))
            if end <= start:
                continue
            self._in_hand[partition] = None
            partition.handed = end
            if partition.active:
                records += chunk.records[start - chunk.first : end - chunk.first]
                self._served[partition.number] = partition
                self._current = chunk if max_records == 1 else None
            else:
                partition.handed = before
        return records

    def _decode(self) -> None:
        slices, topic = self._fetcher.slices, self._member.config.topic
        chunks: list[_Chunk] = []
        count = stored_bytes = decoded_bytes = 0
        while count < len(slices) and decoded_bytes < CHUNK_BYTES:
            partition, batch_slice = slices[count]
            count += 1
            stored_bytes += len(batch_slice.batch)
            if partition.active:
                if not chunks or chunks[-1].partition is not partition or chunks[-1].end != batch_slice.start:
                    chunks.append(_Chunk(partition, batch_slice.start))
                chunk, envelope = chunks[-1], Envelope.of(batch_slice.batch)
                chunk.records += batch_slice.records(topic, envelope)
                chunk.end = batch_slice.end
                chunk.size_bytes += envelope.uncompressed_bytes
                decoded_bytes += envelope.uncompressed_bytes
        self._chunks.extend(chunks)
        self._post(partial(self._fetcher.release, stored_bytes))
        for _ in range(count):
            slices.popleft()
