"""What the core asks its host to do, in order. Each says which method of `Raft` reports it done."""

from msgspec import Struct

from .entries import Entry, Member, Snapshot
from .messages import Message
from .writes import LogChange


class Send(Struct):
    """Send the message. Nothing reports back: Raft copes with its loss."""

    to: Member
    message: Message


class SaveVote(Struct):
    """Make the term and vote durable, then call `vote_saved`."""

    term: int
    vote: Member | None


class Write(Struct):
    """Make the change durable after all earlier ones, then call `written`."""

    id: int
    change: LogChange


class Apply(Struct):
    """These entries have committed: apply them to the state machine, in order."""

    entries: list[Entry]


class RestoreSnapshot(Struct):
    """Replace the state machine's state."""

    snapshot: Snapshot


class LoadEntries(Struct):
    """Read committed entries back from the disk, then call `entries_loaded`."""

    follower: Member
    first_index: int
    last_index: int
    max_bytes: int


class LoadSnapshot(Struct):
    """Read the snapshot at the log's start, then call `snapshot_loaded`."""

    follower: Member
    index: int


class ReadReady(Struct):
    """The effects before this one have applied every write that was acknowledged before the read began."""

    read_id: int


class ReadFailed(Struct):
    """This replica could not confirm the read. The caller may try again, here or at another replica."""

    read_id: int


Effect = Send | SaveVote | Write | Apply | RestoreSnapshot | LoadEntries | LoadSnapshot | ReadReady | ReadFailed
