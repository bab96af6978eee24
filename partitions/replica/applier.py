"""Feeds committed entries to the state machine, and takes a snapshot wherever a segment opens."""

from typing import Generic, TypeVar

from quorumlog.partitions.raft.entries import (
    ApplicationEntry,
    Configuration,
    ConfigurationEntry,
    Entry,
    Snapshot,
    entry_bytes,
)

from .state_machine import StateMachine

M = TypeVar("M", bound=StateMachine)


class Applier(Generic[M]):
    """Recovery and the running partition both go through this, so a restart arrives at the same state."""

    def __init__(self, machine: M) -> None:
        self.machine = machine
        self.configuration = Configuration(())
        self.segment_bytes = 0  # applied since the newest segment opened
        self.unsaved: list[Snapshot] = []
        self._term = 0

    def restore(self, snapshot: Snapshot) -> None:
        self.machine.restore(snapshot.state)
        self.configuration = snapshot.configuration
        self.segment_bytes = 0
        self._term = snapshot.term

    def apply(self, entry: Entry) -> None:
        if isinstance(entry, ApplicationEntry):
            if entry.opens_segment:
                self.unsaved.append(Snapshot(entry.index - 1, self._term, self.configuration, self.machine.snapshot()))
                self.segment_bytes = 0
            self.machine.apply(entry)
        elif isinstance(entry, ConfigurationEntry):
            self.configuration = entry.configuration
        self.segment_bytes += entry_bytes(entry)
        self._term = entry.term
