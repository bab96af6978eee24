import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def no_quorumlog_variables():
    """The shell that runs the tests may be set up for a real cluster, which they must never reach."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.upper().startswith("QUORUMLOG_"):
                patch.delenv(name)
        yield
