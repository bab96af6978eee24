"""How a leader knows a key's version without waiting for a disk: the index's count, plus what it has admitted since."""

from collections import Counter, deque
from collections.abc import Sequence

from quorumlog.partitions.replica.state_machine import Proposal
from quorumlog.partitions.storage.key_index import short_key
from quorumlog.protocol.errors import Unavailable

MAX_RECENT_KEYS = 500_000


class IndexedProposal(Proposal, gc=False):
    """Carries what the index said. `indexed_position` never falls between proposals, unless the index is rebuilt."""

    indexed_position: int = 0
    indexed_version: int = 0  # of the key in its condition, counting the records before that position


class Versions:
    """Counts, by key, the records that the leader has admitted beyond the position that its index has reached."""

    def __init__(self, end_position: int) -> None:
        self._start_position = end_position
        self._batches: deque[tuple[int, Counter[bytes]]] = deque()  # from the start position: each one's end and keys
        self._totals: Counter[bytes] = Counter()
        self._held_keys = 0

    def add(self, keys: Sequence[bytes | None], end_position: int) -> None:
        counts = Counter(short_key(key) for key in keys if key is not None)
        self._batches.append((end_position, counts))
        self._totals.update(counts)
        self._held_keys += len(counts) + 1
        while self._held_keys > MAX_RECENT_KEYS:
            self.forget_before(self._batches[0][0])

    def forget_before(self, position: int) -> None:
        while self._batches and self._batches[0][0] <= position:
            self._start_position, counts = self._batches.popleft()
            self._held_keys -= len(counts) + 1
            for key, count in counts.items():
                if remaining := self._totals.pop(key) - count:
                    self._totals[key] = remaining

    def of(self, key: bytes, proposal: IndexedProposal) -> int:
        if proposal.indexed_position != self._start_position:
            raise Unavailable("the leader's index of keys is catching up with its log")
        return proposal.indexed_version + self._totals[short_key(key)]
