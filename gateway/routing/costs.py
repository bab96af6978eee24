"""The memory costs that `request_table` names. A cost is about the larger of the request and its reply, in bytes."""

from collections.abc import Callable
from typing import Any

from quorumlog.protocol.limits import KIB, MAX_FETCH_BYTES, MAX_TOPIC_PARTITIONS, MIB
from quorumlog.protocol.replies import Code, Failure
from quorumlog.protocol.requests import Append, CommitPositions, Fetch
from quorumlog.runtime.budget import Pool

Cost = int | Callable[[Any], int]

CALL_OVERHEAD_BYTES = KIB

# A request that may wait without limit is counted, not charged. If such requests filled a connection's window,
# the broker would never read the Cancel that ends them.
LONG_POLL = 0
SMALL = CALL_OVERHEAD_BYTES
ROUTES = CALL_OVERHEAD_BYTES + 5 * MAX_TOPIC_PARTITIONS
LARGE_REPLY = MIB  # from this cost up, room for the reply is reserved before the request starts
RESTORE_STEP = MIB // 2  # under LARGE_REPLY: the reply is small, and the sender waits for it before the next step


def append(request: Append) -> int:
    return CALL_OVERHEAD_BYTES + len(request.batch)


def fetch(request: Fetch) -> int:
    return LONG_POLL if request.wait else max(LARGE_REPLY, min(request.max_bytes, MAX_FETCH_BYTES))


def commit_positions(request: CommitPositions) -> int:
    return CALL_OVERHEAD_BYTES + sum(100 + len(saved.note) for saved in request.positions)


def busy(pool: Pool) -> Failure:
    """The answer to a request for which the pool has no room."""
    return Failure(Code.UNAVAILABLE, f"the broker is busy: {pool.refuse()}")
