"""Shares out the files that a process may have open. Running out would fail the journals, and shut out other brokers.

HTTP takes up to half. Clients get a quarter.
"""

import resource
from contextlib import suppress
from typing import TypeVar

from quorumlog.config.settings import ListenerSettings
from quorumlog.gateway.routing.admission import Limits

S = TypeVar("S", bound=ListenerSettings)

_WANTED_FILES = (1_048_576, 10_240)  # to try in turn: macOS states no hard limit, and still has one


def allow_open_files() -> int:
    """Raise the soft limit as far as it goes, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _WANTED_FILES[0]
    for wanted in _WANTED_FILES:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if soft >= allowed:
            break
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return allowed
    return soft


def with_room_for_clients(settings: S, files: int) -> S:
    wanted = Limits(settings).admission.max_connections
    return settings.model_copy(update={"max_connections": min(wanted, files // 4)})
