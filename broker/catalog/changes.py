"""Which partitions the catalog has changed since a reader last looked."""

from collections.abc import Iterable

from msgspec.structs import replace

from quorumlog.protocol.ids import PartitionId

from .model import TopicEntry


class Changes:
    """Entries are replaced and never altered, so one that is still the same object has not changed."""

    def __init__(self) -> None:
        self._seen: dict[str, TopicEntry] = {}

    def take(self, topics: dict[str, TopicEntry]) -> list[PartitionId]:
        """Topics that are gone are not reported."""
        seen, self._seen = self._seen, dict(topics)
        return [
            PartitionId(topic_id, number)
            for topic_id, topic in topics.items()
            if (old := seen.get(topic_id)) is not topic
            for number in _differing(old, topic)
        ]


def _differing(old: TopicEntry | None, new: TopicEntry) -> Iterable[int]:
    if old is None or len(old.placements) != len(new.placements) or replace(old, placements=new.placements) != new:
        return range(len(new.placements))
    return [number for number, placement in enumerate(new.placements) if placement is not old.placements[number]]
