"""What the members of a group and its coordinator exchange. The coordinator never looks inside `data`."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from .ids import PartitionId
from .limits import Count

MAX_NOTE_CHARACTERS = 4096

Name = Annotated[str, Meta(max_length=255)]


class Phase(StrEnum):
    EMPTY = "empty"
    JOINING = "joining"  # waiting for every member to join again
    SYNCING = "syncing"  # waiting for the group's leader to share the partitions out
    STABLE = "stable"


class _Part(Struct, frozen=True, array_like=True):
    pass


class Offer(_Part, frozen=True):
    """An assignment strategy that a member supports, with the member's data for it. Kafka calls this a protocol."""

    protocol: Name
    data: bytes


class Share(_Part, frozen=True):
    """One member's assignment. The member may commit only for its `partitions`, or for any if that is None."""

    member: Name
    partitions: list[PartitionId] | None = None
    data: bytes = b""


class SavedPosition(_Part, frozen=True):
    """The next position that the group is to handle."""

    partition: PartitionId
    position: Count
    note: Annotated[str, Meta(max_length=MAX_NOTE_CHARACTERS)] = ""


class Lineage(_Part, frozen=True):
    """The partition's epoch and the latest reset that a group's position belongs to. Each is 0 if there was none."""

    partition: PartitionId
    epoch: int = 0  # of the partition
    reset: int = 0  # the id of the latest reset of the position


class MemberView(_Part, frozen=True):
    id: str
    client: str
    data: bytes  # of its offer for the group's protocol
    share: Share | None = None


class GroupView(_Part, frozen=True):
    name: str
    phase: Phase
    generation: int
    kind: str
    protocol: str
    members: list[MemberView]
    positions: list[SavedPosition]
