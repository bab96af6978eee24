"""The client's connections. Nothing here makes a caller wait: dialling goes on in the background."""

import anyio

from ...protocol.addresses import Address
from ...protocol.errors import ProtocolError
from ...protocol.handshake import ClientHello
from .connection import Connect, Connection, Refused
from .scheduler import Backoff, Callback, Scheduler

_DIAL_TIMEOUT_S = 5.0
_STAGGER_S = 0.1  # how long one address may keep the next from being tried
_REDIAL_S = 0.5  # between tries of an address, while other brokers serve


class Pool:
    def __init__(self, scheduler: Scheduler, connect: Connect, seeds: list[Address]) -> None:
        self._scheduler = scheduler
        self._connect = connect
        self._seeds = seeds
        self._advertised: dict[int, Address] = {}
        self._cluster_id: str | None = None
        self._trusted: dict[Connection, None] = {}
        self._doubted: dict[Connection, None] = {}  # the latest to fail comes last
        self._dials: dict[Address, anyio.Event] = {}
        self._redial_at: dict[Address, float] = {}
        self._problems: dict[Address, str] = {}
        self._hopeless: dict[Address, bool] = {}
        self._waiters: dict[Callback, None] = {}
        self._seeking = False

    def learn(self, addresses: dict[int, str]) -> None:
        self._advertised = {broker: Address.parse(address) for broker, address in addresses.items()}

    def any(self) -> Connection | None:
        return next(iter(self._open()), None)

    def named(self) -> Connection | None:
        """A connection to a broker that the user named, the earliest in their list."""
        return next((each for seed in self._seeds for each in self._open() if each.address == seed), None)

    def towards(self, broker: int | None) -> Connection | None:
        """A connection to that broker if there is one. Otherwise any, which forwards."""
        for connection in self._open():
            if connection.welcome.broker == broker:
                return connection
        if broker in self._advertised:
            self._dial_if_due(self._advertised[broker])
        return self.any()

    def doubt(self, connection: Connection) -> None:
        """A request failed here. The broker may be cut off from the others, so they get their turn."""
        self._remove(connection)
        if not connection.closed:
            self._doubted[connection] = None
        for address in self._candidates():
            self._dial_if_due(address)

    def notify(self, callback: Callback) -> None:
        """Look for brokers, and call back once at the next new connection."""
        self._waiters[callback] = None
        if not self._seeking and not self._scheduler.closed:
            self._seeking = True
            self._scheduler.tasks.start_soon(self._seek)

    def forget(self, callback: Callback) -> None:
        self._waiters.pop(callback, None)

    def problem(self) -> str:
        """Why there is no connection, or none to a named broker."""
        addresses = self._seeds if self._open() else self._candidates()
        problems = (f"{address} ({self._problems.get(address, 'no answer')})" for address in addresses)
        return f"cannot reach a broker at {', '.join(problems)}; check the address, and that a broker is running there"

    def _open(self) -> list[Connection]:
        return [] if self._scheduler.closed else [each for each in (*self._trusted, *self._doubted) if not each.closed]

    def _remove(self, connection: Connection) -> None:
        self._trusted.pop(connection, None)
        self._doubted.pop(connection, None)

    def _candidates(self) -> list[Address]:
        return list(dict.fromkeys([*self._seeds, *self._advertised.values()]))

    async def _seek(self) -> None:
        backoff = Backoff()
        while self._waiters:
            for address in self._candidates():
                if self._waiters and (dial := self._dial(address)):
                    with anyio.move_on_after(_STAGGER_S):
                        await dial.wait()
            if not self._open() and all(map(self._hopeless.get, self._candidates())):
                self._scheduler.expire_all(self.problem())
            if self._waiters:
                await backoff.sleep()
        self._seeking = False

    def _dial_if_due(self, address: Address) -> None:
        if anyio.current_time() >= self._redial_at.get(address, 0):
            self._dial(address)

    def _dial(self, address: Address) -> anyio.Event | None:
        """Begin a dial unless it is needless. The event is set when it has succeeded or failed."""
        if self._scheduler.closed or address in self._dials:
            return None
        if any(address == each.address for each in self._open()):
            return None
        dial = self._dials[address] = anyio.Event()
        self._scheduler.tasks.start_soon(self._keep, address)
        return dial

    async def _keep(self, address: Address) -> None:
        """The whole life of one connection."""
        connection = await self._greet(address)
        self._redial_at[address] = anyio.current_time() + _REDIAL_S
        self._dials.pop(address).set()
        if connection is None:
            return
        self._trusted[connection] = None
        self._wake_waiters()
        try:
            await connection.run()
        finally:
            self._remove(connection)

    def _wake_waiters(self) -> None:
        for callback in list(self._waiters):
            if callback in self._waiters:
                del self._waiters[callback]
                callback()

    async def _greet(self, address: Address) -> Connection | None:
        try:
            with anyio.fail_after(_DIAL_TIMEOUT_S):
                connection = await Connection.open(self._connect, address, ClientHello(self._cluster_id))
        except OSError as error:
            self._note(address, error.strerror or str(error) or "no answer", hopeless=False)
        except Refused as refusal:
            self._note(address, str(refusal), hopeless=not refusal.passing)
        except ProtocolError:
            self._note(address, "what answers there does not speak Quorumlog's protocol", hopeless=True)
        else:
            self._cluster_id = self._cluster_id or connection.welcome.cluster_id
            if connection.welcome.cluster_id == self._cluster_id:
                self._note(address, "no answer", hopeless=False)
            else:  # this dial began before the first one pinned the cluster
                self._note(address, "it belongs to another cluster", hopeless=True)
                connection.close()
            return connection
        return None

    def _note(self, address: Address, problem: str, *, hopeless: bool) -> None:
        self._problems[address] = problem
        self._hopeless[address] = hopeless
