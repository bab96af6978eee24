"""The user's half of a consumer: it decodes records, hands them out, and notes which are done, on the caller's thread.

A chunk stays here until its records are done, and positions say which come next. So Ctrl-C at any point skips nothing.
"""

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

from .feed import AssignedPartition
from .member import CONSUMER_CLOSED, GroupMember
from .owned_partitions import Targets, lost

MAX_GATHERED_BYTES = 64 * MIB  # a batch stops waiting for more records at about this size
_NAME_CHARACTERS = 80  # of a group's and of a topic's name, so that a source's stays within its limit


class _Chunk:
    __slots__ = ("assigned_partition", "end", "first", "records", "size_bytes")

    def __init__(self, assigned_partition: AssignedPartition, first: int) -> None:
        self.assigned_partition = assigned_partition
        self.first = self.end = first
        self.records: list[Record] = []
        self.size_bytes = 0


class ConsumerBuffer:
    def __init__(self, member: GroupMember, post: Callable[[Callback], None], now: Callable[[], float]) -> None:
        self._member = member
        self._feed = member.feed
        self._post = post
        self._now = now
        self._chunks: deque[_Chunk] = deque()
        self._hot: _Chunk | None = None  # where the one record in hand came from
        self._in_hand: dict[AssignedPartition, None] = {}
        self._served: dict[int, AssignedPartition] = {}  # the latest of each partition to have handed anything out
        self._committing: Targets = {}
        self._seen = 0
        self._due_s = math.inf  # when the records that are waiting go out, however few

    def step(self) -> Record | None:
        """The next record, if it follows the one in hand. This is all that most records cost."""
        chunk = self._hot
        if chunk is None or self._feed.halted or self._feed.paused:
            return None
        assigned_partition = chunk.assigned_partition
        assigned_partition.done = position = assigned_partition.handed
        if position < chunk.end:
            assigned_partition.handed = position + 1
            if assigned_partition.active:
                return chunk.records[position - chunk.first]
            assigned_partition.handed = position
        return None

    def finish(self) -> None:
        """What is in hand is done."""
        for assigned_partition in self._in_hand:
            assigned_partition.done = assigned_partition.handed
        self._let_go()

    def give_back(self) -> None:
        """What is in hand is not done, and comes again."""
        for assigned_partition in self._in_hand:
            assigned_partition.handed = assigned_partition.done
        self._let_go()

    def take(self, max_records: int, max_wait_s: float) -> list[Record] | None:
        """Follows `finish`. Empty at the end, and None if the caller must wait for `more`."""
        feed = self._feed
        while True:
            self._seen = feed.changes  # read first, so that no later change is slept through
            if feed.halted:
                return []
            if feed.paused and not feed.over:
                self._due_s = math.inf
                return None
            chunks, full = self._gather(max_records)
            exhausted = (feed.over or feed.at_end) and not feed.pieces
            if not chunks:
                self._due_s = math.inf
                if exhausted and feed.error:
                    raise feed.error
                if not exhausted:
                    return None
                feed.halted = True
                return []
            if max_wait_s and not full and not exhausted:
                self._due_s = min(self._due_s, self._now() + max_wait_s)
                if self._now() < self._due_s:
                    return None
            self._due_s = math.inf
            if records := self._hand(chunks, max_records):
                return records

    def more(self) -> Start[None]:
        return partial(self._feed.changed, self._seen, self._due_s)

    def commit(self, record: Record | None) -> Start[None]:
        """Count everything handed out as done, or one partition's records up to this one."""
        if self._member.left:
            raise RuntimeError(CONSUMER_CLOSED)
        if record is None:
            targets = {it: it.handed for it in list(self._served.values()) if not it.written_off}
            self._hot, self._committing = None, targets
        else:
            targets = {self._assigned_partition_of(record): record.position + 1}
        for assigned_partition, position in targets.items():
            assigned_partition.done = max(assigned_partition.done, position)
        return partial(self._member.owned.commit, targets)

    def source(self, record: Record, output: int) -> str:
        """A name under which positions only ever rise, unless a record comes again that was handled before."""
        if not isinstance(record, Record):
            raise TypeError(f"source takes a Record, not {type(record).__name__}")
        if (lineage := self._server_of(record).lineage) is None:
            raise Unavailable(
                "a source's name must change when the group is reset, which a broker or gateway of 0.1.0 does not tell:"
                " upgrade every broker and gateway"
            )
        group, reset = self._member.terms.group, lineage.reset
        if len(group) > _NAME_CHARACTERS:
            group = group[: _NAME_CHARACTERS - 16] + sha256(group.encode()).hexdigest()[:16]
        stream = f"{group}/{record.topic[:_NAME_CHARACTERS]}/{record.partition}/{number('output', output)}"
        return f"{stream}/{record.incarnation}/{reset:x}" if reset else f"{stream}/{record.incarnation}"

    def _assigned_partition_of(self, record: Record) -> AssignedPartition:
        if not isinstance(record, Record):
            raise TypeError(f"commit takes a Record or nothing, not {type(record).__name__}")
        assigned_partition = self._server_of(record)
        # It has since got the partition back, further behind or with other records in those positions.
        _, epoch = split_incarnation(record.incarnation)
        if record.position >= assigned_partition.handed or epoch != epoch_at(assigned_partition.cuts, record.position):
            raise lost(self._member.terms, [record.partition])
        return assigned_partition

    def _server_of(self, record: Record) -> AssignedPartition:
        assigned_partition = self._served.get(record.partition)
        if assigned_partition is None or record.topic != self._member.terms.topic:
            raise ValueError(f"this consumer has had no records of {record.topic}/{record.partition}")
        return assigned_partition

    def _let_go(self) -> None:
        self._hot = None
        if not all(assigned_partition.active for assigned_partition in self._in_hand):
            self._post(self._member.owned.tend)
        self._in_hand.clear()
        # A loss fails every commit until the user has moved on from one that reported it.
        for assigned_partition in self._committing:
            assigned_partition.written_off = not assigned_partition.held
        self._committing = {}

    def _gather(self, max_records: int) -> tuple[list[_Chunk], bool]:
        """The chunks that have the next records, and whether these make a full batch."""
        chunks = self._chunks
        while chunks and (
            not chunks[0].assigned_partition.active or chunks[0].assigned_partition.done >= chunks[0].end
        ):
            chunks.popleft()
        gathered: list[_Chunk] = []
        index = count = size_bytes = 0
        while count < max_records and size_bytes < MAX_GATHERED_BYTES:
            if index < len(chunks):
                chunk = chunks[index]
                index += 1
                if (
                    chunk.assigned_partition.active
                    and (waiting := chunk.end - max(chunk.first, chunk.assigned_partition.handed)) > 0
                ):
                    gathered.append(chunk)
                    count += waiting
                    size_bytes += chunk.size_bytes
            elif self._feed.pieces:
                self._decode()
            else:
                return gathered, False
        return gathered, True

    def _hand(self, chunks: list[_Chunk], max_records: int) -> list[Record]:
        records: list[Record] = []
        for chunk in chunks:
            assigned_partition, before = chunk.assigned_partition, chunk.assigned_partition.handed
            start = max(chunk.first, before)
            end = min(chunk.end, start + max_records - len(records))
            if end <= start:
                continue
            self._in_hand[assigned_partition] = None
            assigned_partition.handed = end
            if assigned_partition.active:
                records += chunk.records[start - chunk.first : end - chunk.first]
                self._served[assigned_partition.number] = assigned_partition
                self._hot = chunk if max_records == 1 else None
            else:
                assigned_partition.handed = before
        return records

    def _decode(self) -> None:
        pieces, topic = self._feed.pieces, self._member.terms.topic
        chunks: list[_Chunk] = []
        count = stored_bytes = decoded_bytes = 0
        while count < len(pieces) and decoded_bytes < CHUNK_BYTES:
            assigned_partition, piece = pieces[count]
            count += 1
            stored_bytes += len(piece.batch)
            if assigned_partition.active:
                if (
                    not chunks
                    or chunks[-1].assigned_partition is not assigned_partition
                    or chunks[-1].end != piece.start
                ):
                    chunks.append(_Chunk(assigned_partition, piece.start))
                chunk, envelope = chunks[-1], Envelope.of(piece.batch)
                chunk.records += piece.records(topic, envelope)
                chunk.end = piece.end
                chunk.size_bytes += envelope.uncompressed_bytes
                decoded_bytes += envelope.uncompressed_bytes
        self._chunks.extend(chunks)
        self._post(partial(self._feed.release, stored_bytes))
        for _ in range(count):
            pieces.popleft()
