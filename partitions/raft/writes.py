"""The changes that a replica makes to its stored log. The journal carries them out in the order given."""

from msgspec import Struct

from .entries import Entry, Snapshot


class AppendToLog(Struct, frozen=True):
    entries: list[Entry]


class TruncateLog(Struct, frozen=True):
    """Remove the entry at `index` and all that follow. None of them is committed."""

    index: int


class SaveSnapshot(Struct, frozen=True):
    """Keep a snapshot of committed entries. The entry that follows it is in the log, and opens a segment."""

    snapshot: Snapshot


class CompactLog(Struct, frozen=True):
    """Start the log at the snapshot that was saved at `index`: drop the entries up to it, and older snapshots."""

    index: int


class ReplaceLog(Struct, frozen=True):
    """Replace the whole log, and every snapshot, with one from the leader. It is past the commit index."""

    snapshot: Snapshot


LogChange = AppendToLog | TruncateLog | SaveSnapshot | CompactLog | ReplaceLog
