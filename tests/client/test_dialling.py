"""Names, and where a token may go. The resolver is a fake, and every socket is on loopback."""

import errno
import socket
import time
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import anyio
import pytest

from quorumlog import Client, Unavailable
from quorumlog.net import sockets
from quorumlog.net.sockets import connect_tcp
from quorumlog.protocol.addresses import Address

NAME = Address("broker.test", 7460)
BACKENDS = pytest.mark.parametrize("backend", ["asyncio", "trio"])


@pytest.fixture
def resolver(monkeypatch):
    resolver, real = SimpleNamespace(targets=[], delay_s=0, asked=0), socket.getaddrinfo

    def resolve(host, *arguments, **options):
        if host != NAME.host:
            return real(host, *arguments, **options | {"flags": socket.AI_NUMERICHOST})
        resolver.asked += 1
        time.sleep(resolver.delay_s)
        if not resolver.targets:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", target) for target in resolver.targets]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(sockets, "_slow_answers", {})
    return resolver


@pytest.fixture
def targets():
    """One that answers, one that refuses, and one whose backlog is full, so that it says nothing."""
    with ExitStack() as stack:
        live, silent = (stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=n)) for n in (8, 0))
        stack.enter_context(socket.create_connection(silent.getsockname()))
        (refusing := stack.enter_context(socket.socket())).bind(("127.0.0.1", 0))
        yield SimpleNamespace(live=live.getsockname(), silent=silent.getsockname(), refusing=refusing.getsockname())


def reached(backend, max_wait_s=30):
    async def dial():
        stream = await connect_tcp(NAME, partial(anyio.fail_after, max_wait_s))
        try:
            return stream._socket.getpeername()
        finally:
            stream.close()

    return anyio.run(dial, backend=backend)


@BACKENDS
def test_name_whose_first_address_is_silent_connects(resolver, targets, backend):
    resolver.targets = [targets.silent, targets.refusing, targets.live]
    assert reached(backend, max_wait_s=float("inf")) == targets.live


@BACKENDS
def test_name_is_refused_only_if_no_address_is_silent(resolver, targets, backend):
    resolver.targets = [targets.refusing, targets.refusing]
    with pytest.raises(ConnectionRefusedError):
        reached(backend)
    resolver.targets = [targets.silent, targets.refusing]
    with pytest.raises(TimeoutError):
        reached(backend, max_wait_s=0.4)


@pytest.mark.thorough
@BACKENDS
def test_slow_look_up_is_waited_for_and_used_again(resolver, targets, backend):
    resolver.targets, resolver.delay_s = [targets.live], 1.2
    assert reached(backend, max_wait_s=1) == reached(backend, max_wait_s=1) == targets.live
    assert resolver.asked == 1


def test_name_that_does_not_resolve_is_called_so(resolver):
    with Client(str(NAME), timeout=0.5) as log, pytest.raises(Unavailable, match="cannot look up the name"):
        log.topics()


def test_connect_that_is_under_way_may_say_so_as_windows_does(resolver, targets, monkeypatch):
    class WindowsSocket(socket.socket):
        def connect_ex(self, target):
            code = super().connect_ex(target)
            return 10035 if code == errno.EINPROGRESS else code  # WSAEWOULDBLOCK

        def connect(self, target):
            if code := self.connect_ex(target):
                raise BlockingIOError(code, "A non-blocking socket operation could not be completed immediately")

    resolver.targets = [targets.live]
    monkeypatch.setattr(socket, "socket", WindowsSocket)
    assert reached("asyncio") == targets.live
