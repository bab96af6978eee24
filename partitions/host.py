"""What a partition takes from the broker that hosts it."""

from collections.abc import Callable, Container, Iterable
from pathlib import PurePath
from random import Random
from typing import Protocol

import trio
from msgspec import Struct, field

from ..protocol.features import Feature
from ..protocol.ids import PartitionId
from .budget import Budget
from .clock import Clock
from .confinement import Confinement
from .dates import Dates
from .disk import Disk
from .journal.key_index import KeyIndex
from .journal.storage import Storage
from .problems import Problems
from .raft.entries import Member
from .raft.messages import Message
from .ration import Ration
from .upkeep import Upkeep
from .witnesses import Witnesses

_RECOVERIES_AT_ONCE = 4  # replay is Python, and more threads of it would starve the event loop


class Links(Protocol):
    """The way to the other brokers. No method waits, and none calls back into the partition."""

    def send(self, partition: PartitionId, sender: Member, to: Member, message: Message) -> None: ...

    def announce(self, partition: PartitionId, term: int | None) -> None:
        """This broker leads the partition in that term, or with None no longer leads it."""

    def unreachable(self) -> Iterable[int]: ...

    def supports(self, broker: int, feature: Feature) -> bool:
        """Whether that broker is in touch, and can decode the feature's messages."""


class Host(Struct, frozen=True):
    clock: Clock
    disk: Disk
    storage: Storage
    links: Links
    random: Random
    open_key_index: Callable[[PurePath], KeyIndex]
    upkeep: Upkeep
    dates: Dates
    confinement: Confinement
    witnesses: Witnesses
    budget: Budget = field(default_factory=Budget)
    features: Container[str] = ()  # those that are on in the cluster. More may come, and none goes.
    ration: Ration = field(default_factory=Ration)
    problems: Problems = field(default_factory=Problems)
    recoveries: trio.CapacityLimiter = field(default_factory=lambda: trio.CapacityLimiter(_RECOVERIES_AT_ONCE))
    cuts: trio.Lock = field(default_factory=trio.Lock)  # held by the replica that is cutting a segment
