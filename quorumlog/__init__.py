"""A durable, partitioned event log."""

from quorumlog.client.async_client import AsyncClient
from quorumlog.client.blocking_client import Client
from quorumlog.client.consumers import AsyncConsumer, Consumer
from quorumlog.client.producers import AsyncProducer, Producer
from quorumlog.client.readers import AsyncReader, Reader
from quorumlog.protocol.checkpoint import Checkpoint
from quorumlog.protocol.cluster import (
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
from quorumlog.protocol.errors import (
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
from quorumlog.protocol.records import Ack, Event, Record
from quorumlog.protocol.validation import Batch, EntryValidator, ValidationResult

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
