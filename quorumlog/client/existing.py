"""Whether the topic that `create_topic(exist_ok=True)` has found is the one that was asked for."""

from quorumlog.protocol.cluster import Topic
from quorumlog.protocol.errors import TopicExists


def check_same(topic: Topic, **asked: int | None) -> None:
    """None is a setting that was not passed. A retention of 0 is the same as the topic's None."""
    differ = [name for name, value in asked.items() if value is not None and value != (getattr(topic, name) or 0)]
    if differ:
        found = "; ".join(f"{name}={getattr(topic, name)}, not {asked[name]}" for name in differ)
        fixed = "index_keys" in differ or (
            "partitions" in differ and (topic.index_keys or (asked["partitions"] or 0) < topic.partitions)
        )
        cure = "that cannot be changed, so use another name" if fixed else "change it with alter_topic"
        raise TopicExists(f"topic {topic.name} exists with {found}; {cure}, or leave the setting out")
