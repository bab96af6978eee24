"""Speaking HTTP to a listener, and running a gateway."""

import contextlib
import http.client
import json
import socket
from urllib.parse import urlsplit

from quorumlog import Checkpoint
from quorumlog.gateway.http.listener import HttpListener
from quorumlog.gateway.monitoring.monitor import Monitor
from quorumlog.tools.local_cluster import free_ports

from .support import MAX_WAIT_S, started

BINARY = bytes(range(256))
TEXT = "Pāhala 地震 🌋\r\n\n\u2028\0 +&%data: x"


class Web:
    def __init__(self, url):
        self.url = url
        self.address = urlsplit(url).hostname, urlsplit(url).port

    def connection(self):
        return contextlib.closing(http.client.HTTPConnection(*self.address, timeout=MAX_WAIT_S))

    def socket(self):
        return socket.create_connection(self.address, MAX_WAIT_S)

    def call(self, method, path, body=None, *, status=200, headers=()):
        with self.connection() as connection:
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request(method, path, data, dict(headers))
            response = connection.getresponse()
            answer = response.read()
        assert response.status == status, answer[:1000]
        assert response.getheader("content-type") == (None if status == 204 else "application/json")
        return json.loads(answer) if answer else None

    def get(self, path, **options):
        return self.call("GET", path, **options)

    def error(self, status, method, path, body=None, **options):
        return self.call(method, path, body, status=status, **options)["error"]

    def append(self, topic, *records, status=200, **fields):
        records = [{"value": it} if isinstance(it, str) else it for it in records]
        return self.call("POST", f"/v1/topics/{topic}/records", {"records": records, **fields}, status=status)

    @contextlib.contextmanager
    def events(self, path, headers=()):
        """Each block of the stream as a dict of its fields. A comment's name is empty."""
        with self.connection() as connection:
            connection.request("GET", path, headers={"Accept": "text/event-stream", **dict(headers)})
            with connection.getresponse() as response:
                assert (response.status, response.getheader("content-type")) == (200, "text/event-stream")
                yield blocks_of(response)


def blocks_of(lines):
    block = {}
    for line in lines:
        if line == b"\n":
            yield block
            block = {}
        else:
            name, value = line.decode().removesuffix("\n").split(": ", 1)
            block[name] = json.loads(value) if name == "data" else value


def next_record(blocks):
    block = next(block for block in blocks if "data" in block)
    assert Checkpoint(block["id"]).positions == {block["data"]["partition"]: block["data"]["position"] + 1}
    return block["data"]


def records_path(topic, query="", partition=0):
    return f"/v1/topics/{topic}/partitions/{partition}/records?{query}"


@contextlib.contextmanager
def listening(servers, *, timeout_s=MAX_WAIT_S, any_host=False):
    """A listener in this process, where a test can shrink its limits."""
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    with HttpListener(listener, servers, Monitor(lambda: None, list), timeout_s=timeout_s, any_host=any_host):
        yield Web(url)


def free_addresses(count):
    return [f"127.0.0.1:{port}" for port in free_ports(count)]


@contextlib.contextmanager
def serving_http(command, listen, http, *arguments, **options):
    """`serve` or `gateway` as a process, once its ports are open."""
    with started(command, "--listen", listen, "--http", http, *arguments, **options) as process:
        assert any(b"HTTP is at" in line for line in process.stderr)
        yield process, Web(f"http://{http}")
