"""The limits that clients and brokers both enforce."""

import re
from typing import Annotated

from msgspec import Meta

from .errors import Rejected

KIB = 1024
MIB = 1024 * KIB

MAX_WHOLE = 2**63 - 1
Count = Annotated[int, Meta(ge=0, le=MAX_WHOLE)]

MAX_RECORD_BYTES = 4 * MIB  # key, value and headers together
MAX_BATCH_BYTES = 8 * MIB  # the packed records, before compression
MAX_PACKED_BYTES = MAX_BATCH_BYTES + 128 * KIB  # with its envelope; so that no entry can outgrow a frame
MAX_BATCH_RECORDS = 65_536
MAX_BATCH_HEADERS = 262_144
MAX_FETCH_BYTES = 4 * MIB  # a reply may pass it by one entry
MAX_FRAME_BYTES = 16 * MIB
MAX_HANDSHAKE_BYTES = 64 * KIB
DEFAULT_REPLICAS = 3
MAX_TOPIC_CHARACTERS = 249
MAX_TOPIC_PARTITIONS = 4096
MAX_BROKER_PARTITIONS = 10_000  # replicas on one broker
MAX_STREAM_KEY_BYTES = 64 * KIB  # of a key that is read alone, or whose version is expected
MAX_SOURCE_CHARACTERS = 255
MAX_SOURCES = 100_000  # on one partition
MAX_GROUPS = 100_000
MAX_GROUP_CHARACTERS = 255
MAX_GROUP_MEMBERS = 1000
MAX_GROUP_POSITIONS = 100_000
MAX_MEMBER_TIMEOUT_MS = 24 * 3600 * 1000  # of a session, and of a rebalance
MAX_GROUP_DATA_BYTES = 4 * MIB  # of all members' offers

DEFAULT_SEGMENT_BYTES = 64 * MIB
MIN_SEGMENT_BYTES = 1 * KIB
MAX_SEGMENT_BYTES = 1024 * MIB

# A partition remembers this many outcomes for each producer, so a producer sends no further past its oldest open batch.
REMEMBERED_BATCHES = 8
# A partition forgets a producer that has been silent for this long.
PRODUCER_MEMORY_MS = 15 * 60 * 1000

_TOPIC_NAME = re.compile(rf"[A-Za-z0-9._-]{{1,{MAX_TOPIC_CHARACTERS}}}")


def check_topic_name(name: str) -> None:
    if not _TOPIC_NAME.fullmatch(name) or name in (".", ".."):
        raise Rejected(f"{name[:260]!r} is not a topic name: use 1-249 characters from A-Za-z0-9._- (not . or ..)")


def check_group_name(name: str) -> None:
    if not 1 <= len(name) <= MAX_GROUP_CHARACTERS or not name.isprintable():
        raise Rejected(f"{name[:260]!r} is not a group name: use 1-{MAX_GROUP_CHARACTERS} printable characters")
