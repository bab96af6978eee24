"""The catalog's rules: what each command does to brokers, topics and placement. Every command can be repeated."""

from msgspec import Struct
from msgspec.msgpack import Decoder
from msgspec.structs import replace

from ...partitions.state_machine import decode_versioned, encode_versioned
from ...protocol.cluster import TopicSettings
from ...protocol.errors import Rejected, TopicExists, TopicNotFound, Unavailable
from ...protocol.ids import CATALOG, PartitionId
from ...protocol.limits import MAX_SEGMENT_BYTES, MAX_TOPIC_PARTITIONS, MIN_SEGMENT_BYTES
from ..capacity import check_room
from .model import (
    AddTopic,
    BeginDelete,
    BeginMove,
    BrokerEntry,
    ChangeSettings,
    Command,
    NoteMoved,
    NoteSealed,
    Placement,
    PreferLeader,
    RegisterBroker,
    TopicEntry,
)
from .placement import eligible, member_for, spread

DEFAULT_REPLICAS = 3


class _Saved(Struct, array_like=True):
    brokers: list[BrokerEntry] = []
    topics: list[TopicEntry] = []
    deleted: list[str] = []
    turn: int = 0
    revision: int = 0


_SAVED = Decoder(_Saved)


class CatalogState:
    def __init__(self, state: bytes = b"") -> None:
        saved = decode_versioned(state, _SAVED, "the catalog's snapshot") if state else _Saved()
        self.brokers = {broker.id: broker for broker in saved.brokers}
        self.topics = {topic.id: topic for topic in saved.topics}
        self.named = {topic.name: topic for topic in saved.topics}
        # A broker deletes a topic's files only on finding its id here. Mere absence could be a catalog that is behind.
        self.deleted = dict.fromkeys(saved.deleted)
        self.revision = saved.revision  # counts changes
        self._turn = saved.turn

    def encode(self) -> bytes:
        brokers, topics = list(self.brokers.values()), list(self.topics.values())
        return encode_versioned(_Saved(brokers, topics, list(self.deleted), self._turn, self.revision))

    def placement(self, partition: PartitionId) -> Placement | None:
        topic = self.topics.get(partition.topic_id)
        return topic.placements[partition.number] if topic and 0 <= partition.number < len(topic.placements) else None

    def execute(self, command: Command) -> TopicEntry | None:
        """Gives the topic, if it was made or altered. A command that raises QuorumlogError has changed nothing."""
        match command:
            case RegisterBroker(broker, only_if_new):
                known = self.brokers.get(broker.id)
                if known is None or (known != broker and not only_if_new):
                    self.brokers[broker.id] = broker
                    self.revision += 1
            case AddTopic():
                return self._add_topic(command)
            case ChangeSettings():
                return self._change_settings(command)
            case BeginDelete(topic_id) if topic_id in self.topics:
                self._put(replace(self.topics[topic_id], deleting=True))
            case NoteSealed(topic_id, numbers) if topic_id in self.topics:
                self._note_sealed(self.topics[topic_id], set(numbers))
            case PreferLeader(partition, broker):
                self._prefer(partition, broker)
            case BeginMove(partition, brokers):
                self._begin_move(partition, brokers)
            case NoteMoved(partition, version):
                if (placement := self.placement(partition)) and placement.version == version:
                    self._place(partition, replace(placement, leaving=(), moving=False))
        return None

    def _add_topic(self, command: AddTopic) -> TopicEntry:
        if command.id in self.deleted:
            raise TopicNotFound(f"topic {command.name} was made, and has since been deleted")
        if known := self.named.get(command.name):
            if known.id == command.id:
                return known
            if known.deleting:
                raise Unavailable(f"the old topic {command.name} is still being deleted")
            raise TopicExists(f"topic {command.name} already exists")
        if command.id in self.topics or command.id == CATALOG.topic_id:
            raise Rejected(f"the topic id {command.id} is taken")
        if not 1 <= command.partitions <= MAX_TOPIC_PARTITIONS:
            raise Rejected(f"a topic has from 1 to {MAX_TOPIC_PARTITIONS:,} partitions, not {command.partitions:,}")
        replicas = min(DEFAULT_REPLICAS, len(self.brokers)) if command.replicas is None else command.replicas
        if not 1 <= replicas <= len(self.brokers):
            raise Rejected(f"each replica needs a broker: ask for 1 to {len(self.brokers)} of them, not {replicas}")
        _check_settings(command.settings)
        brokers = eligible(sorted(self.brokers), command.alive, replicas)
        placements = []
        for number in range(command.partitions):
            partition, chosen = PartitionId(command.id, number), spread(brokers, self._turn + number, replicas)
            voters = tuple(member_for(broker, self.brokers[broker].disk_id, partition, 0) for broker in chosen)
            placements.append(Placement(voters, voters))
        check_room(self.topics.values(), placements)
        self._turn += command.partitions
        return self._put(TopicEntry(command.name, command.id, command.settings, tuple(placements)))

    def _change_settings(self, command: ChangeSettings) -> TopicEntry:
        topic = self._live(command.topic_id)
        old = topic.settings
        settings = TopicSettings(
            old.retention_ms if command.retention_ms is None else command.retention_ms or None,
            old.retention_bytes if command.retention_bytes is None else command.retention_bytes or None,
            old.segment_bytes if command.segment_bytes is None else command.segment_bytes,
            old.index_keys,
        )
        _check_settings(settings)
        if command.partitions is not None or command.replicas is not None:
            raise Rejected("this broker cannot change the number of partitions or replicas")
        return self._put(replace(topic, settings=settings))

    def _note_sealed(self, topic: TopicEntry, numbers: set[int]) -> None:
        placements = tuple(replace(p, sealed=True) if n in numbers else p for n, p in enumerate(topic.placements))
        self._put(replace(topic, placements=placements))
        if topic.deleting and all(placement.sealed for placement in placements):
            del self.topics[topic.id], self.named[topic.name]
            self.deleted[topic.id] = None

    def _prefer(self, partition: PartitionId, broker: int) -> None:
        placement = self._live_placement(partition)
        if broker not in placement.brokers:
            raise Rejected(f"broker {broker} holds no replica of that partition: choose one of {placement.brokers}")
        self._place(partition, replace(placement, preferred=broker))

    def _begin_move(self, partition: PartitionId, brokers: list[int]) -> None:
        old = self._live_placement(partition)
        if not brokers or len(set(brokers)) < len(brokers) or not self.brokers.keys() >= set(brokers):
            raise Rejected(f"replicas go on one or more different brokers from {sorted(self.brokers)}")
        if brokers != old.brokers:
            version = old.version + 1
            voters = tuple(
                old.member_on(broker) or member_for(broker, self.brokers[broker].disk_id, partition, version)
                for broker in brokers
            )
            leaving = tuple(member for member in old.voters + old.leaving if member not in voters)
            self._place(partition, Placement(old.founders, voters, leaving, version, moving=True, sealed=old.sealed))

    def _live(self, topic_id: str) -> TopicEntry:
        topic = self.topics.get(topic_id)
        if topic is None or topic.deleting:
            raise TopicNotFound("the topic has been deleted")
        return topic

    def _live_placement(self, partition: PartitionId) -> Placement:
        topic = self._live(partition.topic_id)
        if (placement := self.placement(partition)) is None:
            raise Rejected(f"topic {topic.name} has no partition {partition.number}")
        return placement

    def _place(self, partition: PartitionId, placement: Placement) -> None:
        topic = self.topics[partition.topic_id]
        placements = list(topic.placements)
        placements[partition.number] = placement
        self._put(replace(topic, placements=tuple(placements)))

    def _put(self, topic: TopicEntry) -> TopicEntry:
        if self.topics.get(topic.id) != topic:
            self.topics[topic.id] = self.named[topic.name] = topic
            self.revision += 1
        return topic


def _check_settings(settings: TopicSettings) -> None:
    if not MIN_SEGMENT_BYTES <= settings.segment_bytes <= MAX_SEGMENT_BYTES:
        raise Rejected(f"a segment is from 1 KiB to 1 GiB, not {settings.segment_bytes:,} bytes")
    if any(limit is not None and limit < 1 for limit in (settings.retention_ms, settings.retention_bytes)):
        raise Rejected("a retention must be above zero")
    if settings.index_keys and (settings.retention_ms or settings.retention_bytes):
        raise Rejected("a topic with --index-keys keeps each key's whole history, so it cannot have a retention")
