"""Holds each committed command of the groups against who held which partition, and what members have handled."""

from collections import defaultdict

from msgspec.msgpack import Decoder

from quorumlog.broker.groups.state import Command, Commit, GroupsMachine, RemoveGroup, SetGeneration
from quorumlog.partitions.replica.state_machine import decode_versioned
from quorumlog.protocol.replies import Done

from .violation import Violation

_COMMANDS = Decoder(Command)


class GroupHistory:
    def __init__(self):
        self.generation = 0
        self.shares = {}  # by member: its partitions, or None for any
        self.saved = defaultdict(list)  # by partition: each position that it has had
        self.handled = None  # by partition, the set of positions; None unless the members report them

    def position(self, partition):
        return self.saved[partition][-1] if self.saved[partition] else 0

    def holds(self, member, partition):
        return member in self.shares and (self.shares[member] is None or partition in self.shares[member])


class WatchedGroups(GroupsMachine):
    """The reference for the groups' partition. `histories` are by the group's name."""

    def __init__(self, ledgers, trace):
        super().__init__()
        self.histories = defaultdict(GroupHistory)
        self._ledgers = ledgers
        self._trace = trace

    def execute(self, encoded):
        reply = super().execute(encoded)
        match command := decode_versioned(encoded, _COMMANDS, "a command"):
            case SetGeneration(name, generation) if generation.number > self.histories[name].generation:
                self._note_generation(name, generation)
            case Commit() if isinstance(reply, Done):
                self._check_holder(command)
            case Commit():
                self._trace.count("stale commit refused")
            case RemoveGroup(name) if isinstance(reply, Done):
                self.histories.pop(name, None)
        for name, group in self.state.groups.items():
            for partition, saved in group.positions.items():
                self._note_position(name, partition, saved.position, isinstance(command, Commit) and command.rewind)
        return reply

    def _note_generation(self, name, generation):
        history = self.histories[name]
        shares = {member.id: member.share.partitions for member in generation.members}
        given = [(member, partition) for member, partitions in shares.items() for partition in partitions or ()]
        if len({partition for _, partition in given}) < len(given):
            raise Violation("a partition has one holder", f"group {name} has {shares}")
        if any(history.saved[partition] and not history.holds(member, partition) for member, partition in given):
            self._trace.count("partition changed hands")
        history.generation, history.shares = generation.number, shares

    def _check_holder(self, commit):
        history = self.histories[commit.group]
        for saved in commit.positions:
            if not history.holds(commit.member, saved.partition) and (commit.member or history.shares):
                raise Violation("only the holder commits", f"{commit} is accepted under {history.shares}")

    def _note_position(self, name, partition, position, rewind):
        history = self.histories[name]
        before = history.position(partition)
        if position == before and history.saved[partition]:
            return
        history.saved[partition].append(position)
        if rewind:
            return
        details = f"group {name} goes from {before} to {position} on {partition}"
        if position < before:
            raise Violation("a group's position never goes back", details)
        if history.handled is not None:
            retained = range(max(before, self._ledgers[partition].start_position), position)
            if missed := [each for each in retained if each not in history.handled[partition]]:
                raise Violation("a group passes only what was handled", f"{details}, and nobody handled {missed}")
