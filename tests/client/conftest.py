import pytest

from .loopback import serving


@pytest.fixture
def broker():
    with serving() as cluster:
        yield cluster
