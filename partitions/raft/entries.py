"""What a Raft log holds. Entries and snapshots are the same on every replica, in memory, on the wire and on disk."""

from collections.abc import Callable, Container
from typing import TypeVar

from msgspec import Struct

Number = TypeVar("Number", int, float)


class Member(Struct, frozen=True, order=True, array_like=True, cache_hash=True, gc=False):
    """A replica's identity in its group.

    A replica that has lost its stored state comes back with a new incarnation. Under its old identity it could vote
    twice in a term, or be counted for entries that it no longer has (thesis §3.8).
    """

    broker: int
    incarnation: int


class Configuration(Struct, frozen=True, array_like=True):
    """Who votes, and who only follows.

    While `outgoing` is not empty the configuration is joint: elections and commits need a majority of `voters` and a
    majority of `outgoing`. So the old and the new voters can never decide apart from each other (paper §6).
    """

    voters: tuple[Member, ...]
    outgoing: tuple[Member, ...] = ()
    learners: tuple[Member, ...] = ()
    version: int = 0  # of the latest request to change it, so that a delayed older request can be refused

    @property
    def joint(self) -> bool:
        return bool(self.outgoing)

    @property
    def members(self) -> tuple[Member, ...]:
        return tuple(dict.fromkeys(self.voters + self.outgoing + self.learners))

    def is_voter(self, member: Member) -> bool:
        return member in self.voters or member in self.outgoing

    def quorum_value(self, value_of: Callable[[Member], Number]) -> Number:
        """The highest value that a majority of each voter set has reached. Of 10, 10, 8 and 8, that is 8."""
        value = _majority_value(self.voters, value_of)
        return min(value, _majority_value(self.outgoing, value_of)) if self.outgoing else value

    def has_quorum(self, agrees: Callable[[Member], bool]) -> bool:
        """A replica that is joining knows of no voters yet, and so of no quorum."""
        return bool(self.voters and self.quorum_value(agrees))

    def without_lost(self, lost: Container[Member]) -> "Configuration":
        """The voters that decide, given members that are gone for good. This rule is not in the paper.

        Of exactly two voters, the one that is left decides alone. Both were needed for any majority, so it holds every
        committed entry, and no leader was elected without its vote. With three or more voters nothing changes, because
        the lost one may have been in a majority that left any given survivor out.
        """

        def deciding(half: tuple[Member, ...]) -> tuple[Member, ...]:
            intact = tuple(voter for voter in half if voter not in lost)
            return intact if len(half) == 2 and intact else half

        return Configuration(deciding(self.voters), deciding(self.outgoing))


def _majority_value(voters: tuple[Member, ...], value_of: Callable[[Member], Number]) -> Number:
    return sorted(map(value_of, voters))[(len(voters) - 1) // 2]


class _Entry(Struct, frozen=True, array_like=True):
    index: int
    term: int


class InitialEntry(_Entry, frozen=True, tag=1):
    """A leader's first entry, the paper's no-op (§8). Committing it commits all that the leader inherited."""


class ConfigurationEntry(_Entry, frozen=True, tag=2):
    """A replica uses this configuration as soon as the entry is in its log, committed or not (paper §6)."""

    configuration: Configuration


class ApplicationEntry(_Entry, frozen=True, tag=3):
    """The paper's command: every batch that was waiting at the leader.

    If the batches hold no records, `highest_position` is one below `lowest_position`.
    """

    lowest_position: int
    highest_position: int
    append_ms: int  # the leader's clock: the only time that a state machine may use
    newest_record_ms: int
    opens_segment: bool  # the leader decides, so that segments roll at the same entries on every replica
    batches: list[bytes]

    def has_record_from(self, time_ms: int) -> bool:
        return self.highest_position >= self.lowest_position and self.newest_record_ms >= time_ms


Entry = InitialEntry | ConfigurationEntry | ApplicationEntry

_ENTRY_OVERHEAD_BYTES = 64


def entry_bytes(entry: Entry) -> int:
    """About what the entry takes on the wire or on disk."""
    if isinstance(entry, ApplicationEntry):
        return _ENTRY_OVERHEAD_BYTES + sum(map(len, entry.batches))
    return _ENTRY_OVERHEAD_BYTES


class TermStart(Struct, frozen=True, array_like=True, gc=False):
    """Entries have this term from this index up to the next TermStart."""

    index: int
    term: int


class Snapshot(Struct, frozen=True, array_like=True):
    """The state machine's state and the configuration, as of the entry at `index` (paper §7)."""

    index: int
    term: int
    configuration: Configuration
    state: bytes
