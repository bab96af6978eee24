"""What each request costs in memory, and the refusal of one that there is no room for."""

from quorumlog.protocol.limits import KIB, MAX_FETCH_BYTES, MAX_TOPIC_PARTITIONS, MIB
from quorumlog.protocol.replies import Code, Failure
from quorumlog.protocol.requests import (
    Append,
    CancelMoves,
    CommitPositions,
    DeleteTopic,
    DescribeGroup,
    Fetch,
    ForceRecover,
    GetDigests,
    GetLayout,
    GetStatus,
    GroupHeartbeat,
    JoinGroup,
    ListGroups,
    ListMoves,
    ListSources,
    ListTopics,
    Locate,
    MoveReplicas,
    Rebalance,
    RemoveBroker,
    Request,
    Restore,
    Summarize,
    SyncGroup,
)
from quorumlog.runtime.budget import Pool

CALL_OVERHEAD_BYTES = KIB


def cost_of(request: Request) -> int:
    """About the larger of the request and its reply. From 1 MiB, room for the reply is set aside first."""
    match request:
        case Append():
            return CALL_OVERHEAD_BYTES + len(request.batch)
        case Fetch(wait=True) | DeleteTopic() | MoveReplicas() | GroupHeartbeat() | JoinGroup() | SyncGroup():
            return 0
        case Fetch():
            return max(MIB, min(request.max_bytes, MAX_FETCH_BYTES))
        case (
            GetStatus()
            | GetLayout()
            | ListTopics()
            | ListGroups()
            | DescribeGroup()
            | Summarize()
            | ListSources()
            | GetDigests()
        ):
            return MIB
        case Restore():  # its reply is small, and its sender waits for that
            return MIB // 2
        case Rebalance() | RemoveBroker() | ListMoves() | CancelMoves() | ForceRecover():
            return MIB
        case CommitPositions():
            return CALL_OVERHEAD_BYTES + sum(100 + len(saved.note) for saved in request.positions)
        case Locate():
            return CALL_OVERHEAD_BYTES + 5 * MAX_TOPIC_PARTITIONS
    return CALL_OVERHEAD_BYTES


def busy(pool: Pool) -> Failure:
    return Failure(Code.UNAVAILABLE, f"the broker is busy: {pool.refuse()}")
