"""A cluster is founded once, when all its first brokers have met. Its id follows from their disks."""

import hashlib
import logging

import trio

from ..config.settings import Settings
from ..gateway.client.connection import Connect, Refused, greet
from ..partitions.clock import Clock
from ..partitions.journal.errors import StorageError
from ..partitions.journal.metastore import Founder, Founding
from ..partitions.journal.storage import Storage
from ..protocol.errors import ProtocolError
from ..protocol.handshake import Unwelcome
from .peers.wire import ACQUAINTANCES, Acquaintance, Introduction

_REMINDER_S = 10.0

logger = logging.getLogger(__name__)


class Foundation:
    """While there is no founding, `awaited` says of each broker that is missing why it is."""

    def __init__(self, settings: Settings, storage: Storage, connect: Connect, clock: Clock) -> None:
        self.awaited: dict[int, str] = {}
        self._settings = settings
        self._storage = storage
        self._connect = connect
        self._clock = clock
        self._me = Founder(settings.id, storage.identity.disk_id, str(settings.address), settings.priority)

    async def found(self) -> Founding:
        settings, clock = self._settings, self._clock
        remind_at_s = clock.now() + _REMINDER_S / 10
        while (founding := self._storage.identity.founding) is None:
            if founding := await self._meet():
                await self._storage.save_founding(founding)
                continue
            if clock.now() >= remind_at_s:
                remind_at_s = clock.now() + _REMINDER_S
                logger.warning("%s", self.problem())
            await clock.sleep(settings.heartbeat_interval_ms / 1000)
        founders = [founder.broker for founder in founding.founders]
        if strangers := sorted(settings.peers.keys() - founders):
            logger.warning("ignoring peers %s: the cluster was founded by %s, and stays so", strangers, founders)
        return founding

    def answer(self, introduction: Introduction) -> Acquaintance | Unwelcome:
        founding, founders = self._storage.identity.founding, sorted(self._settings.peers or [self._me.broker])
        if introduction.receiver != self._me.broker:
            return Unwelcome(f"it is broker {self._me.broker}")
        if founding is None and introduction.founders != founders:
            return Unwelcome(f"its --peers lists brokers {founders}; give every broker the same list")
        return Acquaintance(self._me, founding)

    def problem(self) -> str:
        missing = ", ".join(f"broker {n} at {self._settings.peers[n]} ({why})" for n, why in self.awaited.items())
        return f"a new cluster starts once all its brokers have met, and broker {self._me.broker} awaits {missing}"

    async def _meet(self) -> Founding | None:
        """Every answer is from this one round, so that a broker that has since been wiped is never counted."""
        peers = [peer for peer in self._settings.peers if peer != self._me.broker]
        met: dict[int, Acquaintance] = {}
        async with trio.open_nursery() as tasks:
            for peer in peers:
                tasks.start_soon(self._introduce, peer, met)
        for peer, acquaintance in sorted(met.items()):
            if acquaintance.founding is not None:
                return self._check_own_part(acquaintance.founding, peer)
        if len(met) < len(peers):
            return None
        founders = sorted([self._me, *(each.founder for each in met.values())], key=lambda founder: founder.broker)
        disks = " ".join(f"{founder.broker}:{founder.disk_id}" for founder in founders)
        return Founding(hashlib.sha256(disks.encode()).hexdigest()[:32], tuple(founders))

    async def _introduce(self, peer: int, met: dict[int, Acquaintance]) -> None:
        settings, problem = self._settings, "no answer"
        with self._clock.move_on_after(settings.election_timeout_ms / 1000):
            hello = Introduction(peer, sorted(settings.peers))
            try:
                stream, _, met[peer] = await greet(self._connect, settings.peers[peer], hello, ACQUAINTANCES)
            except (OSError, ProtocolError, Refused) as error:
                problem = str(error)
            else:
                stream.close()
                self.awaited.pop(peer, None)
                return
        self.awaited[peer] = problem

    def _check_own_part(self, founding: Founding, peer: int) -> Founding:
        me, data = self._me, self._settings.data
        disk_ids = {founder.broker: founder.disk_id for founder in founding.founders}
        if me.broker not in disk_ids:
            raise StorageError(
                f"broker {peer} is in a cluster of brokers {list(disk_ids)}, which cannot take new ones:"
                " check --id and --peers"
            )
        if disk_ids[me.broker] != me.disk_id:
            raise StorageError(
                f"broker {me.broker} helped found cluster {founding.cluster_id} with other data than is in {data},"
                " and without it could break promises that it made: point --data at its own directory"
            )
        return founding
