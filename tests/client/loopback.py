"""A fake cluster of one broker on a loopback socket, served by threads."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

from .fake_cluster import FakeCluster, Session


class LoopbackCluster(FakeCluster):
    def __init__(self, address):
        super().__init__({1: address})
        self.address = address
        self.silence_ms = 10**9  # it sends no pulses
        self.changed = threading.Condition()  # held while a request is handled
        self.create("t")

    def wait_until(self, condition):
        with self.changed:
            assert self.changed.wait_for(condition, timeout=60)


class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        cluster = self.server.cluster
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with cluster.changed:
            session = Session(cluster, 1, self.write, self.hang_up)
        with suppress(OSError):
            while data := self.request.recv(1 << 16):
                with cluster.changed:
                    session.feed(data)
                    cluster.changed.notify_all()
        with cluster.changed:
            session.close()
            cluster.changed.notify_all()

    def write(self, data):
        with suppress(OSError):
            self.request.sendall(data)

    def hang_up(self):
        with suppress(OSError):
            self.request.shutdown(socket.SHUT_RDWR)


@contextmanager
def serving():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.cluster = LoopbackCluster(f"127.0.0.1:{server.server_address[1]}")
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server.cluster
        finally:
            server.shutdown()
            thread.join()
            with server.cluster.changed:
                server.cluster.disconnect()
