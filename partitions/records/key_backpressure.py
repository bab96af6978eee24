"""Holds back the producers of a partition whose leader's index of keys has fallen behind its log."""

from collections import deque
from collections.abc import Callable

from msgspec import Struct

from quorumlog.partitions.replica.proposals import MAX_WAITING_BYTES, too_busy
from quorumlog.partitions.replica.replica import Replica
from quorumlog.protocol.batch import Envelope
from quorumlog.protocol.errors import Rejected
from quorumlog.protocol.limits import MAX_BATCH_RECORDS
from quorumlog.protocol.replies import Respond
from quorumlog.protocol.requests import Append

from .indexer import Indexer
from .machine import RecordMachine


class _Held(Struct, gc=False):
    request: Append
    respond: Respond
    records: int


class KeyBackpressure:
    """While the index lags, one record is let in for each two that it goes through, so it is sure to catch up.

    The smallest batches go first, so a bulk load delays only itself. Each producer's batches keep their order.
    """

    def __init__(
        self, replica: Replica[RecordMachine], indexer: Indexer, append: Callable[[Append, Respond], None]
    ) -> None:
        self._replica = replica
        self._indexer = indexer
        self._append = append
        self._queues: dict[int, deque[_Held]] = {}  # by producer; none is empty
        self._held_bytes = 0
        self._credit_records = 0.0
        indexer.stepped.append(self._index_stepped)
        replica.hooks.changed.append(self._release)

    def append(self, request: Append, respond: Respond) -> None:
        if not self._queues and not self._indexer.lagging:
            self._append(request, respond)
            return
        try:
            envelope = Envelope.of(request.batch)
        except Rejected:  # as the leader will find for itself
            envelope = Envelope()
        records = min(envelope.count, MAX_BATCH_RECORDS)
        if envelope.producer_id not in self._queues and self._admits(records):
            self._append(request, respond)
        elif self._held_bytes >= MAX_WAITING_BYTES:
            respond(too_busy(self._replica.label))
        else:
            self._held_bytes += len(request.batch)
            self._queues.setdefault(envelope.producer_id, deque()).append(_Held(request, respond, records))

    def _index_stepped(self, records: int) -> None:
        earned = min(self._credit_records + records / 2, MAX_BATCH_RECORDS)
        self._credit_records = earned if self._indexer.lagging else 0
        self._release()

    def _release(self) -> None:
        for producer, queue in sorted(self._queues.items(), key=lambda pair: pair[1][0].records):
            while queue and self._admits(queue[0].records):
                held = queue.popleft()
                self._held_bytes -= len(held.request.batch)
                if not queue:
                    del self._queues[producer]
                self._append(held.request, held.respond)

    def _admits(self, records: int) -> bool:
        """It spends the credit. A replica that does not lead holds nothing back, so that clients hear of that."""
        if not self._indexer.lagging or not self._replica.leading:
            return True
        if records > self._credit_records:
            return False
        self._credit_records -= records
        return True
