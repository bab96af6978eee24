"""The catalog as a state machine. It compacts in the classic way: everything before the newest snapshot goes."""

from contextlib import suppress

from msgspec.msgpack import Decoder

from ...partitions.raft.entries import ApplicationEntry
from ...partitions.state_machine import Admission, Proposal, decode_versioned
from ...protocol.errors import QuorumlogError, TopicExists, TopicNotFound, Unavailable
from ...protocol.replies import Code, Done, Failure, Topics
from .model import Command
from .state import CatalogState

_COMMAND: Decoder[Command] = Decoder(Command)
_CODES = {TopicExists: Code.TOPIC_EXISTS, TopicNotFound: Code.TOPIC_NOT_FOUND, Unavailable: Code.UNAVAILABLE}


class CatalogMachine:
    def __init__(self) -> None:
        self.state = CatalogState()
        self.first_kept_index = 0

    def apply(self, entry: ApplicationEntry) -> None:
        if entry.opens_segment:
            self.first_kept_index = entry.index
        for command in map(_decode, entry.batches):
            with suppress(QuorumlogError):  # the leader came to the same refusal, and has passed it on
                self.state.execute(command)

    def snapshot(self) -> bytes:
        return self.state.encode()

    def restore(self, state: bytes) -> None:
        self.state = CatalogState(state)

    def sequencer(self) -> "CatalogSequencer":
        return CatalogSequencer(CatalogState(self.snapshot()))


class CatalogSequencer:
    end_position = 0

    def __init__(self, state: CatalogState) -> None:
        self._state = state

    def admit(self, proposal: Proposal, append_ms: int) -> Admission:
        """A client's command is logged even if it is refused: only its commit shows that the answer is current."""
        revision = self._state.revision
        try:
            topic = self._state.execute(_decode(proposal.batch))
        except QuorumlogError as error:
            return Admission(proposal.batch, Failure(_CODES.get(type(error), Code.REJECTED), str(error)))
        if proposal.internal and self._state.revision == revision:
            return Admission(None, Done())
        return Admission(proposal.batch, Topics([topic.describe()]) if topic else Done())


def _decode(batch: bytes) -> Command:
    return decode_versioned(batch, _COMMAND, "a command in the catalog")
