"""What is replicated of groups: each one's latest finished generation, and its positions. Nothing here expires.

A commit is checked against the generation before it in the log. A new owner learns its positions only after its own
generation is logged, so no commit from an old owner can follow that, whatever any coordinator believes.
"""

from msgspec import Struct
from msgspec.msgpack import Decoder
from msgspec.structs import replace

from quorumlog.partitions.replica.state_machine import decode_versioned, encode_versioned
from quorumlog.partitions.replica.system_partition import SystemMachine
from quorumlog.protocol.epochs import Cuts, current_epoch, resume_at
from quorumlog.protocol.groups import Offer, SavedPosition, Share
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.kafka_shares import KAFKA_CONSUMER, assigned_partitions
from quorumlog.protocol.limits import MAX_GROUP_POSITIONS, MAX_GROUPS
from quorumlog.protocol.replies import Code, Done, Failure, Reply


class _StoredInGroups(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """New fields go last, with a default. An older broker refuses them, since its next snapshot would lose them."""


class MemberEntry(_StoredInGroups, frozen=True):
    id: str
    client: str
    offers: list[Offer]
    session_ms: int
    rebalance_ms: int
    share: Share | None = None


class Generation(_StoredInGroups, frozen=True):
    number: int = 0
    kind: str = ""
    protocol: str = ""
    members: list[MemberEntry] = []  # the group's leader first


class SetGeneration(_StoredInGroups, frozen=True, tag=1):
    group: str
    generation: Generation


class Commit(_StoredInGroups, frozen=True, tag=2):
    group: str
    member: str
    generation: int
    positions: list[SavedPosition]
    rewind: bool


class ResetPositions(Commit, frozen=True, tag=21):
    """A commit from outside the group. Its id is drawn at random."""

    id: int


class RemoveGroup(_StoredInGroups, frozen=True, tag=3):
    group: str


class ForgetTopics(_StoredInGroups, frozen=True, tag=4):
    topic_ids: list[str]


class Rewind(_StoredInGroups, frozen=True, tag=20):
    """A forced recovery has cut the partition's log. Groups that had come further go back to the cut."""

    partition: PartitionId
    cuts: Cuts


class _SavedGroup(_StoredInGroups, frozen=True):
    name: str
    generation: Generation
    positions: list[SavedPosition]


class _SavedGroups(_StoredInGroups, frozen=True):
    groups: list[_SavedGroup] = []
    revision: int = 0


class _SavedGroupsExtension(_SavedGroups, frozen=True):
    """Written only once a command has set one of these, which a broker of 0.1.0 never holds."""

    epochs: list[tuple[PartitionId, int]] = []
    resets: dict[str, list[tuple[PartitionId, int]]] = {}  # by group


Command = SetGeneration | Commit | RemoveGroup | ForgetTopics | Rewind | ResetPositions

_SAVED = Decoder(_SavedGroupsExtension)
_COMMAND: Decoder[Command] = Decoder(Command)


class StoredGroup:
    def __init__(self, generation: Generation, positions: list[SavedPosition]) -> None:
        self.generation = generation
        self.positions = {saved.partition: saved for saved in positions}
        self.resets: dict[PartitionId, int] = {}  # the id of each position's latest reset

    def lag(self, partition: PartitionId, start: int, end: int) -> int:
        """Of the records that are kept."""
        saved = self.positions.get(partition)
        return max(0, end - max(start, saved.position if saved else 0))


class GroupsState:
    def __init__(self, state: bytes = b"") -> None:
        saved = decode_versioned(state, _SAVED, "the groups' snapshot") if state else _SavedGroupsExtension()
        self.groups = {group.name: StoredGroup(group.generation, group.positions) for group in saved.groups}
        self.revision = saved.revision
        self.epochs = dict(saved.epochs)  # that every group's position on the partition is in, unless that is 0
        for name, resets in saved.resets.items():
            self.groups[name].resets.update(resets)

    def encode(self) -> bytes:
        groups = [_SavedGroup(name, it.generation, list(it.positions.values())) for name, it in self.groups.items()]
        resets = {name: list(it.resets.items()) for name, it in self.groups.items() if it.resets}
        if self.epochs or resets:
            return encode_versioned(_SavedGroupsExtension(groups, self.revision, list(self.epochs.items()), resets))
        return encode_versioned(_SavedGroups(groups, self.revision))

    def group(self, name: str) -> StoredGroup:
        """One that is not known is empty."""
        return self.groups.get(name) or StoredGroup(Generation(), [])

    def execute(self, command: Command) -> Reply:
        if isinstance(command, ForgetTopics):
            self._forget(set(command.topic_ids))
            return Done()
        if isinstance(command, Rewind):
            self._rewind(command.partition, command.cuts)
            return Done()
        group = self.group(command.group)
        # A generation is never refused. The coordinator has counted its group, and its members are waiting.
        if isinstance(command, Commit) and command.group not in self.groups and len(self.groups) >= MAX_GROUPS:
            return too_many_groups()
        match command:
            case SetGeneration(_, generation):
                if generation.number > group.generation.number:
                    group.generation = generation
            case Commit():
                if refusal := _refuse_commit(group, command):
                    return refusal
                for saved in command.positions:
                    known = group.positions.get(saved.partition)
                    if command.rewind or known is None or saved.position >= known.position:
                        group.positions[saved.partition] = saved
                        if isinstance(command, ResetPositions):
                            group.resets[saved.partition] = command.id
            case RemoveGroup(name) if group.generation.members:
                return has_members(name)
        self.groups[command.group] = group
        if isinstance(command, RemoveGroup):
            del self.groups[command.group]
        self.revision += 1
        return Done()

    def _forget(self, topic_ids: set[str]) -> None:
        for group in self.groups.values():
            for partition in [partition for partition in group.positions if partition.topic_id in topic_ids]:
                del group.positions[partition]
                group.resets.pop(partition, None)
                self.revision += 1
        for partition in [partition for partition in self.epochs if partition.topic_id in topic_ids]:
            del self.epochs[partition]
            self.revision += 1

    def _rewind(self, partition: PartitionId, cuts: Cuts) -> None:
        epoch = self.epochs.get(partition, 0)
        if epoch == current_epoch(cuts):
            return
        for group in self.groups.values():
            if saved := group.positions.get(partition):
                group.positions[partition] = replace(saved, position=resume_at(cuts, saved.position, epoch))
        self.epochs[partition] = current_epoch(cuts)
        self.revision += 1


class GroupsMachine(SystemMachine[GroupsState]):
    def decode(self, state: bytes) -> GroupsState:
        return GroupsState(state)

    def execute(self, command: bytes) -> Reply:
        return self.state.execute(decode_versioned(command, _COMMAND, "a command for the groups"))


def may_hold(kind: str, members: list[MemberEntry], topic_id: str, topic: str | None) -> bool:
    """Whether one of a group's members has been given a partition of the topic. Its name may not be known."""
    shares = [member.share for member in members if member.share]
    if kind == KAFKA_CONSUMER:
        return any(topic in (name, None) for share in shares for name, _ in assigned_partitions(share.data))
    return any(it.partitions is None or topic_id in {held.topic_id for held in it.partitions} for it in shares)


def has_members(group: str) -> Failure:
    return Failure(Code.GROUP_NOT_EMPTY, f"group {group} has members: stop its consumers, or wait for them to expire")


def too_many_groups() -> Failure:
    cure = "`quorumlog group delete` removes one that is no longer used"
    return Failure(Code.REJECTED, f"a cluster keeps up to {MAX_GROUPS:,} groups: {cure}")


def unknown_member(group: str) -> Failure:
    return Failure(Code.UNKNOWN_MEMBER, f"the consumer is no longer a member of group {group}")


def stale_generation(group: str) -> Failure:
    return Failure(Code.STALE_GENERATION, f"group {group} has shared its partitions out again")


def _refuse_commit(group: StoredGroup, commit: Commit) -> Failure | None:
    partitions: set[PartitionId] = {saved.partition for saved in commit.positions}
    if len(group.positions) + sum(partition not in group.positions for partition in partitions) > MAX_GROUP_POSITIONS:
        return Failure(Code.REJECTED, f"a group keeps up to {MAX_GROUP_POSITIONS:,} positions")
    if not commit.member:
        return has_members(commit.group) if group.generation.members else None
    member = next((member for member in group.generation.members if member.id == commit.member), None)
    if member is None or member.share is None:
        return unknown_member(commit.group)
    if commit.generation != group.generation.number:
        return stale_generation(commit.group)
    if member.share.partitions is not None and not partitions.issubset(member.share.partitions):
        return Failure(Code.STALE_GENERATION, f"another member of group {commit.group} has that partition")
    return None
