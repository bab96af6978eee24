"""Identifiers. Cluster, topic and disk ids are 32 hexadecimal digits, drawn at random and never reused."""

from random import Random
from typing import Annotated

from msgspec import Meta, Struct

TopicId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class PartitionId(Struct, frozen=True, order=True, array_like=True, cache_hash=True, gc=False):
    """Storage and routing go by topic id, so a topic made again under an old name shares nothing with the old one."""

    topic_id: Annotated[str, Meta(max_length=32)]
    number: int

    def __str__(self) -> str:
        return f"{self.topic_id}-{self.number}"


# The system partitions share a topic id that no topic can have.
CATALOG = PartitionId("0" * 32, 0)
GROUPS = PartitionId("0" * 32, 1)
SYSTEM = (CATALOG, GROUPS)


def new_id(random: Random) -> str:
    return f"{random.getrandbits(128):032x}"
