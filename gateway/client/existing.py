"""Whether the topic that `create_topic(exist_ok=True)` has found is the one that was asked for."""

from ...protocol.cluster import Topic
from ...protocol.errors import TopicExists


def check_same(
    topic: Topic,
    partitions: int | None,
    replicas: int | None,
    retention_ms: int | None,
    retention_bytes: int | None,
    segment_bytes: int | None,
    index_keys: bool | None,
) -> None:
    """None is a setting that was not passed. A retention of 0 is the same as the topic's None."""
    asked = {
        "partitions": partitions,
        "replicas": replicas,
        "retention_ms": retention_ms,
        "retention_bytes": retention_bytes,
        "segment_bytes": segment_bytes,
        "index_keys": index_keys,
    }
    differ = [name for name, value in asked.items() if value is not None and value != (getattr(topic, name) or 0)]
    if differ:
        found = "; ".join(f"{name}={getattr(topic, name)}, not {asked[name]}" for name in differ)
        fixed = "index_keys" in differ or (
            "partitions" in differ and (topic.index_keys or (partitions or 0) < topic.partitions)
        )
        cure = "that cannot be changed, so use another name" if fixed else "change it with alter_topic"
        raise TopicExists(f"topic {topic.name} exists with {found}; {cure}, or leave the setting out")
