"""The reader's half of a read: it turns fetched batches into records, on the caller's thread."""

import heapq
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from operator import attrgetter, length_hint

from quorumlog.client.routing.scheduler import Callback
from quorumlog.protocol.batch import Envelope
from quorumlog.protocol.limits import KIB
from quorumlog.protocol.records import Record

from .prefetch import Prefetch

CHUNK_BYTES = 256 * KIB  # decoded at a time, which bounds what compression can hide


class RecordDecoder:
    """Decodes a read's batches a chunk at a time, and applies its `limit` and `last`."""

    def __init__(self, prefetch: Prefetch, post: Callable[[Callback], None]) -> None:
        self.current: Iterator[Record] = iter(())  # decoded, and not yet handed over
        self._chunk: list[Record] = []
        self._prefetch = prefetch
        self._post = post
        self._remaining = prefetch.selection.limit
        self._backlog: list[Record] | None = []
        self._closed = False

    def refill(self) -> bool | None:
        """True if `current` has records, False at the end, and None if the caller must wait for the prefetch."""
        while not length_hint(self.current):
            if self._closed or self._remaining == 0:
                self.close()
                return False
            over = self._prefetch.over  # read first: slices may still arrive until it is set
            if not self._prefetch.slices:
                if over and self._prefetch.error:
                    raise self._prefetch.error
                return False if over else None
            self._chunk = self._next_chunk()
            if self._remaining is not None:
                del self._chunk[self._remaining :]
                self._remaining -= len(self._chunk)
            self.current = iter(self._chunk)
        return True

    def take(self) -> list[Record]:
        """All that `current` has left. A whole chunk is handed over as it is, since a copy touches every record."""
        if length_hint(self.current) < len(self._chunk):
            return list(self.current)
        records, self._chunk, self.current = self._chunk, [], iter(())
        return records

    def close(self) -> None:
        self._chunk.clear()
        if not self._closed:
            self._closed = True
            self._post(self._prefetch.stop)

    def _next_chunk(self) -> list[Record]:
        if not self._prefetch.sorts_backlog or self._backlog is None:
            return self._decode()
        last = self._prefetch.selection.last or 0
        if self._prefetch.slices[0] is not None:
            self._backlog += self._decode()
            if len(self._backlog) > 2 * last:
                self._backlog = _newest(self._backlog, last)
            return []
        records, self._backlog = _interleave(_newest(self._backlog, last)), None
        self._prefetch.slices.popleft()
        return records

    def _decode(self) -> list[Record]:
        """Pieces leave the queue only once decoded, so that Ctrl-C during the work skips nothing."""
        slices, topic = self._prefetch.slices, self._prefetch.selection.topic
        records: list[Record] = []
        count = stored_bytes = decoded_bytes = 0
        while count < len(slices) and decoded_bytes < CHUNK_BYTES and (batch_slice := slices[count]):
            envelope = Envelope.of(batch_slice.batch)
            records += batch_slice.records(topic, envelope)
            count += 1
            stored_bytes += len(batch_slice.batch)
            decoded_bytes += envelope.uncompressed_bytes
        self._post(partial(self._prefetch.release, stored_bytes))
        for _ in range(count):
            slices.popleft()
        return records


def _newest(records: list[Record], count: int) -> list[Record]:
    return heapq.nlargest(count, records, key=attrgetter("timestamp", "position", "partition"))


def _interleave(records: list[Record]) -> list[Record]:
    """By time, as far as that keeps each partition in its own order."""
    records.sort(key=attrgetter("partition", "position"))
    partitions = [list(group) for _, group in groupby(records, attrgetter("partition"))]
    return list(heapq.merge(*partitions, key=attrgetter("timestamp")))
