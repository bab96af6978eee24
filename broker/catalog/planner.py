"""Which replicas should move. The controller plans, and the catalog keeps the plan, so a new controller carries on."""

from collections import Counter, defaultdict
from collections.abc import Collection

from quorumlog.protocol.ids import PartitionId

from .layout import PlacementRules
from .model import MoveTarget


def plan_repairs(state: PlacementRules, alive: Collection[int]) -> list[MoveTarget]:
    """The moves that take replicas off departing brokers, and give each partition as many as it should have."""
    if state.tally.fits(state.staying):
        return []
    planner = _Planner(state, alive)
    planner.repair()
    return planner.changes()


def plan_rebalance(state: PlacementRules, alive: Collection[int]) -> list[MoveTarget]:
    """Those, and the moves that even out replicas and preferred leaders among the live brokers."""
    planner = _Planner(state, alive)
    planner.repair()
    while planner.even_replicas():
        pass
    while planner.even_leaders():
        pass
    return planner.changes()


class _Planner:
    """It starts from where each partition is headed, so planning again during a move adds nothing."""

    def __init__(self, state: PlacementRules, alive: Collection[int]) -> None:
        self._staying = state.staying
        self._live = [n for n in self._staying if n in alive]
        self._placements = {
            partition: placement
            for topic in state.topics.values()
            if not topic.deleting
            for partition, placement in topic.partitions()
        }
        self._targets = {partition: placement.target for partition, placement in self._placements.items()}
        self._load: Counter[int] = Counter()
        self._topic_loads: defaultdict[str, Counter[int]] = defaultdict(Counter)
        for partition, brokers in self._targets.items():
            self._load.update(brokers)
            self._topic_loads[partition.topic_id].update(brokers)

    def changes(self) -> list[MoveTarget]:
        return [
            MoveTarget(it, brokers) for it, brokers in self._targets.items() if brokers != self._placements[it].target
        ]

    def repair(self) -> None:
        for partition, brokers in self._targets.items():
            wanted = min(self._placements[partition].replicas, len(self._staying))
            for broker in [n for n in brokers if n not in self._staying]:
                self._swap(partition, broker, self._least_loaded(partition) if len(brokers) <= wanted else None)
            while len(brokers) > wanted:
                self._swap(partition, max(reversed(brokers), key=lambda n: self._load_key(partition, n)), None)
            while len(brokers) < wanted:
                self._swap(partition, None, self._least_loaded(partition))

    def even_replicas(self) -> bool:
        """One pass, and whether it moved any. A move evens its topic, or leaves that as even and evens the whole."""
        moved = False
        for partition, brokers in self._targets.items():
            load = self._topic_loads[partition.topic_id]
            pairs = [(old, new) for old in brokers if old in self._live for new in self._live if new not in brokers]
            gaps = [(load[old] - load[new], self._load[old] - self._load[new], old, new) for old, new in pairs]
            if gaps and (widest := max(gaps))[:2] > (1, 1):
                self._swap(partition, *widest[2:])
                moved = True
        return moved

    def even_leaders(self) -> bool:
        """Shift one lead to a broker with at least two fewer, through others if the two share no partition."""
        led: dict[int, list[list[int]]] = {n: [] for n in self._live}
        for brokers in self._targets.values():
            led.get(brokers[0], []).append(brokers)
        for source in sorted(led, key=lambda n: -len(led[n])):
            chains: dict[int, list[tuple[list[int], int]]] = {source: []}
            reached = [source]
            for giver in reached:  # it grows: a search by breadth
                for brokers, taker in ((each, n) for each in led[giver] for n in each):
                    if taker in led and taker not in chains:
                        chains[taker] = [*chains[giver], (brokers, taker)]
                        reached.append(taker)
            idlest = min(reached, key=lambda n: len(led[n]))
            if len(led[source]) - len(led[idlest]) > 1:
                for brokers, taker in chains[idlest]:
                    brokers.remove(taker)
                    brokers.insert(0, taker)
                return True
        return False

    def _load_key(self, partition: PartitionId, broker: int) -> tuple[bool, int, int]:
        return broker not in self._live, self._topic_loads[partition.topic_id][broker], self._load[broker]

    def _least_loaded(self, partition: PartitionId) -> int | None:
        others = [n for n in self._staying if n not in self._targets[partition]]
        return min(others, key=lambda n: self._load_key(partition, n), default=None)

    def _swap(self, partition: PartitionId, old: int | None, new: int | None) -> None:
        """The newcomer takes the other's place in the order of leaders."""
        brokers = self._targets[partition]
        place = len(brokers) if old is None else brokers.index(old)
        brokers[place : place + 1] = [] if new is None else [new]
        for broker, change in ((old, -1), (new, 1)):
            if broker is not None:
                self._load[broker] += change
                self._topic_loads[partition.topic_id][broker] += change
