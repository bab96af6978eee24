"""A durable, partitioned event log."""

from .gateway.client.async_client import AsyncClient
from .gateway.client.blocking_client import Client
from .gateway.client.groups.consumers import AsyncConsumer, Consumer
from .gateway.client.producers import AsyncProducer, Producer
from .gateway.client.readers import AsyncReader, Reader
from .protocol.checkpoint import Checkpoint
from .protocol.cluster import (
    BrokerStatus,
    ClusterStatus,
    Group,
    GroupPartition,
    GroupReset,
    GroupStatus,
    PartitionStatus,
    PositionRange,
    Problem,
    Source,
    Topic,
)
from .protocol.errors import (
    Forbidden,
    GroupNotFound,
    OutcomeUnknown,
    PartitionLost,
    PositionConflict,
    PositionOutOfRange,
    QuorumlogError,
    RecordRejected,
    Rejected,
    StaleCheckpoint,
    TopicExists,
    TopicNotFound,
    Unauthenticated,
    Unavailable,
)
from .protocol.records import Ack, Event, Record
from .protocol.validation import Batch, EntryValidator, ValidationResult

__all__ = [
    "Ack",
    "AsyncClient",
    "AsyncConsumer",
    "AsyncProducer",
    "AsyncReader",
    "Batch",
    "BrokerStatus",
    "Checkpoint",
    "Client",
    "ClusterStatus",
    "Consumer",
    "EntryValidator",
    "Event",
    "Forbidden",
    "Group",
    "GroupNotFound",
    "GroupPartition",
    "GroupReset",
    "GroupStatus",
    "OutcomeUnknown",
    "PartitionLost",
    "PartitionStatus",
    "PositionConflict",
    "PositionOutOfRange",
    "PositionRange",
    "Problem",
    "Producer",
    "QuorumlogError",
    "Reader",
    "Record",
    "RecordRejected",
    "Rejected",
    "Source",
    "StaleCheckpoint",
    "Topic",
    "TopicExists",
    "TopicNotFound",
    "Unauthenticated",
    "Unavailable",
    "ValidationResult",
]
