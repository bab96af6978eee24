"""What the gateway needs of what is behind it: its own broker, or a whole cluster."""

from collections.abc import Sequence
from typing import Protocol

from ..protocol.addresses import Address
from ..protocol.ids import PartitionId
from ..protocol.replies import Abandon, Failure, Respond
from ..protocol.requests import Request


class Backend(Protocol):
    def handle(self, request: Request, respond: Respond) -> Abandon | None:
        """Answer, with NOT_LEADER if another broker must. A long wait can be abandoned."""

    def topic_name(self, topic_id: str) -> str | Failure:
        """For checking rights. Where the name is not known, the answer for a request that needs it."""

    def leader_of(self, partition: PartitionId) -> int | None: ...

    def addresses_of(self, broker: int) -> Sequence[Address]:
        """Where the broker may be found, the likeliest first."""
