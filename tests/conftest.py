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
def children_hear_ctrl_c():
    """A shell's background job ignores SIGINT. Children inherit that, but not a handler that does nothing."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)
