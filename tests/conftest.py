import os
import signal

import pytest


@pytest.fixture(autouse=True, scope="session")
def no_quorumlog_variables():
    """The shell that runs the tests may be set up for a real cluster, which they must never reach."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.upper().startswith("QUORUMLOG_"):
                patch.delenv(name)
        yield


@pytest.fixture(autouse=True, scope="session")
def cached_bytecode(pytestconfig):
    """Where writing bytecode is turned off, each of the hundreds of processes that tests start would compile anew."""
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("PYTHONDONTWRITEBYTECODE") and hasattr(pytestconfig, "cache"):
            patch.delenv("PYTHONDONTWRITEBYTECODE")
            patch.setenv("PYTHONPYCACHEPREFIX", str(pytestconfig.cache.mkdir("bytecode")))
        yield


@pytest.fixture(autouse=True, scope="session")
def children_hear_signals():
    """A background job ignores SIGINT, and nohup SIGHUP. Children inherit that, but not a handler that does nothing."""
    for number in signal.SIGINT, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
