"""The catalog as a state machine."""

from msgspec.msgpack import Decoder

from quorumlog.partitions.replica.state_machine import decode_versioned
from quorumlog.partitions.replica.system_partition import SystemMachine
from quorumlog.protocol.errors import Rejected, TopicExists, TopicNotFound, Unavailable
from quorumlog.protocol.replies import Code, Done, Failure, Reply, Topics

from .model import Command
from .state import CatalogState

_COMMAND: Decoder[Command] = Decoder(Command)
_CODES = {TopicExists: Code.TOPIC_EXISTS, TopicNotFound: Code.TOPIC_NOT_FOUND, Unavailable: Code.UNAVAILABLE}


class CatalogMachine(SystemMachine[CatalogState]):
    def decode(self, state: bytes) -> CatalogState:
        return CatalogState(state)

    def execute(self, command: bytes) -> Reply:
        try:
            topic = self.state.execute(decode_versioned(command, _COMMAND, "a command in the catalog"))
        except (Rejected, TopicNotFound, Unavailable) as error:
            return Failure(_CODES.get(type(error), Code.REJECTED), str(error))
        return Topics([topic.describe()]) if topic else Done()
