"""A broker as an operating-system process: real disk, sockets and signals."""

import importlib
import inspect
import os
import signal
import sys
from contextlib import closing
from random import Random
from typing import cast

import trio

from ..config.settings import Settings
from ..partitions.clock import Clock
from ..partitions.journal.sqlite_metastore import SqliteMetastore
from ..partitions.local_disk import LocalDisk, lock_directory
from ..protocol.errors import QuorumlogError
from ..protocol.validation import EntryValidator
from .broker import Broker, raft_settings
from .network import TcpNetwork
from .node import Seams

# A disk thread needs the interpreter for a moment between system calls. By default it may wait 5 ms for each turn.
_SWITCH_INTERVAL_S = 0.0005


def serve(settings: Settings) -> None:
    """Until SIGTERM or SIGINT. Raises QuorumlogError if the broker cannot start or cannot go on."""
    validator = load_validator(settings.validator) if settings.validator else None
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    with closing(TcpNetwork(settings.listen)) as network, lock_directory(settings.data):
        metastore = SqliteMetastore(settings.data / "metastore.db")
        seams = Seams(Clock(), LocalDisk(), metastore, network, Random())
        try:
            trio.run(_run_until_signalled, Broker(settings, raft_settings(settings), seams, validator))
        except ExceptionGroup as group:
            cause: BaseException = group
            while isinstance(cause, ExceptionGroup):
                cause = cause.exceptions[0]
            if isinstance(cause, QuorumlogError):
                raise cause from None
            raise


async def _run_until_signalled(broker: Broker) -> None:
    async def watch() -> None:
        async for _ in signals:
            broker.stop()

    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as tasks:
            tasks.start_soon(watch)
            await broker.run()
            tasks.cancel_scope.cancel()


def load_validator(name: str) -> EntryValidator:
    module, _, attribute = name.partition(":")
    sys.path.append(os.getcwd())  # last, so that an application's modules shadow nothing that is installed
    try:
        validator = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise QuorumlogError(
            f"cannot load the validator {name} ({error!r}): it must be installed, or in the working directory"
        ) from None
    if not callable(validator) or inspect.iscoroutinefunction(validator):
        raise QuorumlogError(f"the validator {name} must be a plain function from a Batch to a ValidationResult")
    return cast(EntryValidator, validator)
