"""A durable, partitioned event log."""

from .gateway.client.async_client import AsyncClient
from .gateway.client.blocking_client import Client
from .gateway.client.groups.consumers import AsyncConsumer, Consumer
from .gateway.client.producers import AsyncProducer, Producer
from .gateway.client.readers import AsyncReader, Reader
from .protocol.cluster import (
    BrokerStatus,
    ClusterStatus,
    Group,
    GroupPartition,
    GroupStatus,
    PartitionStatus,
    PositionRange,
    Problem,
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
    "Client",
    "ClusterStatus",
    "Consumer",
    "EntryValidator",
    "Event",
    "Forbidden",
    "Group",
    "GroupNotFound",
    "GroupPartition",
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
    "Topic",
    "TopicExists",
    "TopicNotFound",
    "Unauthenticated",
    "Unavailable",
    "ValidationResult",
]
