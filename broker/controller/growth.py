"""Decides whether a topic may gain partitions, which sends most of its keys to another partition than before.

A source's resend would then be written a second time, and a group that lags could handle a key's new records first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import trio

from quorumlog.broker.catalog.catalog import Catalog
from quorumlog.broker.catalog.model import TopicEntry
from quorumlog.broker.groups.state import GroupsState, may_hold
from quorumlog.partitions.replica.system_partition import SystemPartition
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.limits import MAX_TOPIC_PARTITIONS
from quorumlog.protocol.replies import Code, Failure, Reply, Respond, Summary
from quorumlog.protocol.requests import AlterTopic, Request, Summarize
from quorumlog.runtime.clock import Clock
from quorumlog.runtime.future import Future

_CATCH_UP_TRIES = 8  # for a group that is running, and may only have yet to commit
_CATCH_UP_PAUSE_S = 0.25
_AT_ONCE = 32
_FORCE = "If that does no harm, as when records have no keys, add --force (force=True)"


@dataclass(eq=False, repr=False)
class Growth:
    """Refuses to add partitions to a topic that has sources or a lagging group.

    `ask` takes a request to its partition's leader. `has_tokens` says whether groups' names may be secret.
    """

    _catalog: Catalog
    _groups: SystemPartition[GroupsState]
    _ask: Callable[[Request, Respond], object]
    _has_tokens: Callable[[], bool]
    _clock: Clock
    _tasks: trio.Nursery

    def guard(self, request: AlterTopic, alter: Callable[[], None], respond: Respond) -> None:
        """Calls `alter`, or gives `respond` the refusal."""
        if request.partitions is None or request.force:
            alter()
        elif self._catalog.leading:
            check = partial(self._tasks.start_soon, self._check, request.topic_id, request.partitions, alter, respond)
            self._catalog.when_current(check, respond)
        else:
            alter()  # which only the controller can do, so the request is sent on

    async def _check(self, topic_id: str, partitions: int, alter: Callable[[], None], respond: Respond) -> None:
        topic = self._catalog.state.topics.get(topic_id)
        # The catalog has its own answers to all else.
        grows = topic and not topic.settings.index_keys and len(topic.placements) < partitions <= MAX_TOPIC_PARTITIONS
        if topic and grows and (refusal := await self._objection(topic)):
            respond(refusal)
        else:
            alter()

    async def _objection(self, topic: TopicEntry) -> Failure | None:
        for tries_left in reversed(range(_CATCH_UP_TRIES)):
            if isinstance(ranges := await self._ranges(topic), Failure):
                return ranges
            if isinstance(lags := await self._lags(topic, ranges), Failure):
                return lags
            if not lags:
                return None
            name, lag = max(lags.items(), key=lambda pair: pair[1])
            if not tries_left or not all(self._groups.state.group(each).generation.members for each in lags):
                break
            await self._clock.sleep(_CATCH_UP_PAUSE_S)
        group = "a group" if self._has_tokens() else f"group {name}"
        return _refusal(
            topic,
            f"{group} has a lag of {lag:,} on it, and could handle a key's new records before its old ones",
            "Pause the producers until every group has caught up, or delete one that is no longer used:"
            " see `quorumlog group list` and `group describe`",
        )

    async def _ranges(self, topic: TopicEntry) -> dict[PartitionId, range] | Failure:
        """The positions that each partition holds, unless one has a source or cannot say."""
        partitions, ranges = [partition for partition, _ in topic.partitions()], {}
        for first in range(0, len(partitions), _AT_ONCE):
            asked = {partition: Future[Reply]() for partition in partitions[first : first + _AT_ONCE]}
            for partition, answer in asked.items():
                self._ask(Summarize(partition), answer.set)
            for partition, answer in asked.items():
                if isinstance(reply := await answer.get(), Failure):
                    final = reply.code is Code.TOPIC_NOT_FOUND
                    return reply if final else Failure(Code.UNAVAILABLE, reply.message)
                assert isinstance(reply, Summary)
                if reply.source_count:
                    return _refusal(
                        topic,
                        "it has sources, and a resend whose key has moved would be written twice",
                        f"`quorumlog source list {topic.name}` shows them. Stop their writers once all that they have"
                        " sent is acknowledged, and run `quorumlog source forget`",
                    )
                ranges[partition] = range(reply.start, reply.end)
        return ranges

    async def _lags(self, topic: TopicEntry, ranges: dict[PartitionId, range]) -> dict[str, int] | Failure:
        """Of the groups that have one."""
        current = Future[bool]()
        self._groups.confirm(current.set)
        if not await current.get():
            return Failure(Code.UNAVAILABLE, f"{self._groups.label} has no leader, so the groups' lag is not known")
        lags = {}
        for name, group in self._groups.state.groups.items():
            reads = may_hold(group.generation.kind, group.generation.members, topic.id, topic.name)
            if reads or not group.positions.keys().isdisjoint(ranges.keys()):
                lags[name] = sum(group.lag(partition, held.start, held.stop) for partition, held in ranges.items())
        return {name: lag for name, lag in lags.items() if lag}


def _refusal(topic: TopicEntry, reason: str, cure: str) -> Failure:
    return Failure(Code.REJECTED, f"topic {topic.name} cannot gain partitions now: {reason}. {cure}. {_FORCE}")
