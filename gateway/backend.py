"""What the gateway needs of the broker behind it."""

from collections.abc import Sequence
from typing import Protocol

from ..protocol.addresses import Address
from ..protocol.ids import PartitionId
from ..protocol.replies import Abandon, Respond
from ..protocol.requests import Request


class Backend(Protocol):
    def handle(self, request: Request, respond: Respond) -> Abandon | None:
        """Answer from this broker alone, or with NOT_LEADER if another must. A long wait can be abandoned."""

    def leader_of(self, partition: PartitionId) -> int | None: ...

    def addresses_of(self, broker: int) -> Sequence[Address]:
        """Where the broker may be found, the likeliest first."""
