"""How a leader knows a key's version without waiting for a disk: the index's count, plus what it has admitted since."""

from collections import Counter, deque
from collections.abc import Sequence
from hashlib import sha512

from quorumlog.partitions.replica.state_machine import Proposal
from quorumlog.protocol.errors import Unavailable

MAX_RECENT_KEYS = 300_000
_DIGEST_BYTES = 64


def short_key(key: bytes) -> bytes:
    """Long keys go by their digest, which is longer than any key that is kept as it is."""
    return key if len(key) < _DIGEST_BYTES else sha512(key).digest()


class IndexedProposal(Proposal, gc=False):
    """Carries what the index said. `indexed_position` never falls between proposals, unless the index is rebuilt."""

    indexed_position: int = 0
    indexed_version: int = 0  # of the key in its condition, counting the records before that position


class Versions:
    """Counts, by key, the records that the leader has admitted beyond the position that its index has reached."""

    def __init__(self, end_position: int) -> None:
        self._start_position = end_position
        self._batches: deque[tuple[int, list[bytes]]] = deque()  # from the start position: each one's end and keys
        self._totals: Counter[bytes] = Counter()
        self._held_keys = 0

    def add(self, keys: Sequence[bytes | None], end_position: int) -> None:
        held = [key for key in keys if key is not None]
        if max(map(len, held), default=0) >= _DIGEST_BYTES:
            held = list(map(short_key, held))
        self._batches.append((end_position, held))
        self._totals.update(held)
        self._held_keys += len(held) + 1
        while self._held_keys > MAX_RECENT_KEYS:
            self.forget_before(self._batches[0][0])

    def forget_before(self, position: int) -> None:
        while self._batches and self._batches[0][0] <= position:
            self._start_position, keys = self._batches.popleft()
            self._held_keys -= len(keys) + 1
            for key in keys:
                if remaining := self._totals.pop(key) - 1:
                    self._totals[key] = remaining

    def of(self, key: bytes, proposal: IndexedProposal) -> int:
        if proposal.indexed_position != self._start_position:
            raise Unavailable("the leader's index of keys is catching up with its log")
        return proposal.indexed_version + self._totals[short_key(key)]
