"""What is wrong with the cluster as a whole, from what its brokers say of their replicas."""

from collections import Counter
from collections.abc import Iterator, Mapping

from quorumlog.broker.peers.cluster_view import DialFailure
from quorumlog.protocol.cluster import BrokerStatus, PartitionStatus, Problem
from quorumlog.runtime.problems import CRITICAL, NOTICE, WARNING

_NAMED = 3  # partitions in one message
_PER_KIND = 10  # of one broker's problems: a failed disk has one for each replica
_ELECT = "bring a majority of replicas up and in touch"
_OR_RECOVER = "; if it is lost for good, see `quorumlog cluster force-recover`"
_CATCH_UP = "a replica catches up by itself while its broker is up; if it does not, see that broker's log and disk"
_REGAIN = (
    "if `quorumlog cluster moves` shows none on the way, add a broker with `quorumlog serve --join`,"
    " or ask for fewer with `quorumlog topic alter TOPIC --replicas N`"
)


def diagnose(
    brokers: list[BrokerStatus],
    catalog: PartitionStatus,
    groups: PartitionStatus,
    partitions: list[PartitionStatus],
    due: Mapping[tuple[str, int], int],
    noted: list[Problem],
    dial_failures: Mapping[int, DialFailure],
) -> list[Problem]:
    """All problems, the most severe first. `noted` are those that the brokers have found in themselves.

    `due` is how many replicas each partition should have by now, by its topic and number.
    """
    down = [(it, dial_failures.get(it.id)) for it in brokers if not it.alive]
    # Forced recovery can lose records, so it is not suggested while a broker may be running and only out of reach.
    elect = _ELECT + _OR_RECOVER * all(failure is not None and failure.absent for _, failure in down)
    problems = [*_of_brokers(down), *_of_system(catalog, groups, elect), *_of_topics(partitions, due, elect)]
    problems += _capped(noted)
    return sorted(problems, key=lambda it: {CRITICAL: 0, NOTICE: 2}.get(it.severity, 1))


def _of_brokers(down: list[tuple[BrokerStatus, DialFailure | None]]) -> Iterator[Problem]:
    for it, failure in down:
        way = f"{it.address} ({failure.reason})" if failure else it.address
        cure = f"start it, or check the way to {way}; if it is gone, `quorumlog cluster remove {it.id}`"
        yield Problem("broker_down", WARNING, f"broker {it.id} is down", cure, it.id)


def _of_system(catalog: PartitionStatus, groups: PartitionStatus, elect: str) -> Iterator[Problem]:
    if catalog.leader is None:
        yield Problem("no_controller", CRITICAL, "no controller, so topics cannot be made, changed or deleted", elect)
    if groups.leader is None:
        yield Problem("no_coordinator", CRITICAL, "no coordinator, so groups can neither join nor commit", elect)
    if lagging := _lagging([catalog, groups]):
        message = f"{' and '.join(it.topic for it in lagging)} out of sync on {_brokers_behind(lagging)}"
        yield Problem("system_under_replicated", WARNING, message, _CATCH_UP)


def _of_topics(partitions: list[PartitionStatus], due: Mapping[tuple[str, int], int], elect: str) -> Iterator[Problem]:
    if leaderless := [it for it in partitions if it.leader is None]:
        yield Problem("leaderless", CRITICAL, _partitions(leaderless, "without a leader"), elect)
    if lagging := _lagging(partitions):
        message = _partitions(lagging, f"out of sync on {_brokers_behind(lagging)}")
        yield Problem("under_replicated", WARNING, message, _CATCH_UP)
    if short := [it for it in partitions if len(it.replicas) < due[it.topic, it.partition]]:
        yield Problem("short_of_replicas", WARNING, _partitions(short, "short of replicas"), _REGAIN)


def _capped(noted: list[Problem]) -> Iterator[Problem]:
    seen: Counter[tuple[str, str, int | None]] = Counter()
    for it in noted:
        seen[it.kind, it.severity, it.broker] += 1
        if seen[it.kind, it.severity, it.broker] <= _PER_KIND:
            yield it
    for (kind, severity, broker), count in seen.items():
        if count > _PER_KIND:
            message = f"broker {broker} has {count - _PER_KIND} more of the kind {kind}"
            yield Problem(kind, severity, message, "see that broker's log", broker)


def _lagging(partitions: list[PartitionStatus]) -> list[PartitionStatus]:
    return [it for it in partitions if it.leader is not None and len(it.in_sync) < len(it.replicas)]


def _brokers_behind(partitions: list[PartitionStatus]) -> str:
    ids = {broker for it in partitions for broker in it.replicas if broker not in it.in_sync}
    return f"broker{'s' * (len(ids) > 1)} {', '.join(map(str, sorted(ids)))}"


def _partitions(partitions: list[PartitionStatus], state: str) -> str:
    names = ", ".join(f"{it.topic}/{it.partition}" for it in partitions[:_NAMED]) + ", ..." * (len(partitions) > _NAMED)
    return f"{len(partitions)} partition{'s' * (len(partitions) > 1)} {state} ({names})"
