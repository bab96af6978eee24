"""How a client command gets its client: `@client_command` gives it the options that say where, and as whom."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from ... import AsyncClient, Client
from ...protocol.addresses import DEFAULT_ADDRESS
from .options import DEFAULT_TIMEOUT_S, Server, Timeout


class Target(Struct, frozen=True):
    """The cluster that a command is for."""

    server: str
    timeout_s: float

    def client(self) -> Client:
        return Client(self.server, timeout=self.timeout_s)

    def async_client(self) -> AsyncClient:
        return AsyncClient(self.server, timeout=self.timeout_s)


def _target(*, server: Server = DEFAULT_ADDRESS, timeout_s: Timeout = DEFAULT_TIMEOUT_S) -> Target:
    return Target(server, timeout_s)


def client_command(command: Callable[..., None]) -> Callable[..., None]:
    """For a command whose first parameter is a Target. It goes beneath `@app.command()`.

    A command that has a parameter with the name of a shared option keeps its own, and the Target has the default.
    """
    _, *own = inspect.signature(command).parameters.values()
    taken = {parameter.name for parameter in own}
    shared = [parameter for name, parameter in inspect.signature(_target).parameters.items() if name not in taken]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        target = _target(**{parameter.name: arguments.pop(parameter.name) for parameter in shared})
        command(target, **arguments)

    run.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
    return run
