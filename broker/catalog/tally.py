"""Running counts over the placements of all topics, so that no command has to look at every partition."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import TypeVar

from .model import Placement

K = TypeVar("K")


class Tally:
    """A partition that waits to move counts where it is headed."""

    def __init__(self, placements: Iterable[Placement]) -> None:
        self.held: Counter[int] = Counter()  # replicas, by broker
        self.moving = 0
        self.queued = 0
        self._sizes: Counter[tuple[int, int]] = Counter()  # partitions, by the replicas that they have and should have
        self.replace((), placements)

    def replace(self, old: Iterable[Placement], new: Iterable[Placement]) -> None:
        for change, placements in ((-1, old), (1, new)):
            for placement in placements:
                brokers = placement.target
                for broker in brokers:
                    self.held[broker] += change
                self._sizes[len(brokers), placement.replicas] += change
                self.moving += change * bool(placement.origin)
                self.queued += change * bool(placement.queued)
        self.held, self._sizes = _tidied(self.held), _tidied(self._sizes)

    def fits(self, brokers: Collection[int]) -> bool:
        """Whether all replicas are on these brokers, and each partition has as many as it should and they can hold."""
        right_sizes = all(size == min(wanted, len(brokers)) for size, wanted in self._sizes)
        return right_sizes and all(broker in brokers for broker in self.held)


def _tidied(counts: Counter[K]) -> Counter[K]:
    """In order and without zeros, so that a tally is the same however it came about."""
    return Counter({key: count for key, count in sorted(counts.items()) if count})
