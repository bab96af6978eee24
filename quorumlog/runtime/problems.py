"""What is wrong on one broker just now. `status`, the metrics and the dashboard all show this one list."""

from collections.abc import Callable, Hashable, Iterable

from quorumlog.protocol.cluster import Problem

CRITICAL = "critical"  # something cannot be served
WARNING = "warning"  # all is served, but a margin of safety is gone
NOTICE = "notice"  # under way or harmless: the cluster still counts as healthy


class Problems:
    """Use it on the event loop. Each of `sources` is asked whenever the list is wanted, and must not block."""

    def __init__(self) -> None:
        self.sources: list[Callable[[], Iterable[Problem]]] = []
        self._noted: dict[Hashable, Problem] = {}

    def note(self, key: Hashable, problem: Problem | None) -> None:
        """It stands until the key is noted again. None clears it."""
        if problem is None:
            self._noted.pop(key, None)
        else:
            self._noted[key] = problem

    def current(self) -> list[Problem]:
        return [*self._noted.values(), *(problem for source in self.sources for problem in source())]
