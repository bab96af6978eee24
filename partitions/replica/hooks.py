"""The points at which a part, such as retention or the key index, is called during a replica's work."""

from collections.abc import Awaitable, Callable

from msgspec import Struct

from quorumlog.partitions.raft.messages import Message
from quorumlog.protocol.replies import Failure

from .state_machine import Proposal

# Is told how many bytes a scrub has just checked, and sleeps for long enough to keep it to its rate.
Pace = Callable[[int], Awaitable[None]]


class Hooks(Struct):
    """Each part adds its callbacks when it is made. The replica calls those of a list in the order they were added."""

    # On the leader, before a client's proposal is queued. A failure is the client's answer.
    refuse_proposal: list[Callable[[Proposal], Failure | None]] = []
    # Before Raft sees a peer's message. False drops it, which Raft treats as a loss on the network.
    admit_message: list[Callable[[Message], bool]] = []
    # After each step that has committed entries or changed the leadership, and when the replica stops.
    changed: list[Callable[[], None]] = []
    # Before the entries below this index are dropped. A part that says False calls `Replica.wake` when it is ready.
    may_compact: list[Callable[[int], bool]] = []
    # After the scrubber has checked the journal, so that the part can check files of its own.
    scrub: list[Callable[[Pace], Awaitable[None]]] = []
    # After the replica's last write has finished, and before its journal is closed.
    close: list[Callable[[], Awaitable[None]]] = []
