"""What the HTTP listener refuses, and what it outlives. None of it needs a broker."""

import gzip
import http.client
import json

import pytest

from quorumlog.gateway.http import app, connections, gate, memory
from quorumlog.protocol.columns import BATCH_OVERHEAD_BYTES
from quorumlog.protocol.limits import MIB

from .support import wait_until
from .web import free_addresses, listening, records_path

APPEND = "/v1/topics/t/records"


@pytest.fixture(scope="module")
def web():
    with listening(free_addresses(1)[0], timeout_s=0.05) as web:
        yield web


def error_on(sock):
    with http.client.HTTPResponse(sock) as response:
        response.begin()
        return response.status, json.load(response)["error"]["code"]


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        (APPEND, b"", "not JSON"),
        (APPEND, b"value=x", "not JSON"),
        (APPEND, b'{"records": [{"value": "\xff"}]}', "UTF-8"),
        (APPEND, b'{"records": [{"value": "\\ud800"}]}', "not JSON"),
        pytest.param(APPEND, b'{"records": ' + b"[" * 100_000, "$.records[0]", id="deep"),
        (APPEND, {"records": [{"key": "k"}]}, "needs `value`"),
        (APPEND, {"records": []}, "length >= 1"),
        (APPEND, {"records": [{"value": 1}]}, "$.records[0].value"),
        (APPEND, {"records": [{"value_base64": "?"}]}, "base64"),
        (APPEND, {"records": [{"value": "", "key": "a", "key_base64": "YQ=="}]}, "record 0, key and key_base64"),
        (APPEND, {"records": [{"timestamp": 2**63}]}, "timestamp"),
        (APPEND, {"records": [{"value": ""}], "expected_postion": 0}, "unknown field `expected_postion`"),
        (APPEND + "?expected_position=0", {"records": [{"value": ""}]}, "unknown field `expected_position`"),
        (APPEND, {"records": [{"value": ""}], "source": "s"}, "give both"),
        (APPEND, b'{"records": [{"value": "a"}], "records": [{"value": "b"}]}', "'records' is given twice"),
        (APPEND, b'{"records": [{"value": "a", "v\\u0061lue": "b"}]}', "'value' is given twice"),
        (APPEND, b'{"records": [{"value": "", "headers": [{"name": "a", "name": "b"}]}]}', "'name' is given twice"),
        (APPEND, b'{"expected_position": 0, "records": [{"value": ""}], "expected_position": null}', "twice"),
        ("/v1/topics", b'{"name": "a", "name": "b"}', "'name' is given twice"),
        ("/v1/groups/g/reset", b'{"topic": "t", "to": 0, "to": "latest"}', "'to' is given twice"),
        (records_path("t", "topic=u"), None, "'topic' is given twice"),
        (records_path("t", "from=yesterday"), None, "earliest, latest"),
        (records_path("t", "from=2026-03-01T09:30:00"), None, "with its zone"),
        (records_path("t", "from=1&from=2"), None, "twice"),
        (records_path("t", "wait=nan"), None, "$.wait"),
        (records_path("t", "wait=301"), None, "300"),
        (records_path("t", "limit=0"), None, "$.limit"),
        (records_path("t", "key=%FF"), None, "key_base64"),
        (records_path("t", partition="x"), None, "$.partition"),
    ],
)
def test_wrong_request_is_told_what_is_expected(web, path, body, expected):
    error = web.error(400, "GET" if body is None else "POST", path, body)
    assert (error["code"], error["outcome"]) == ("bad_request", "not_written")
    assert expected in error["message"]


@pytest.mark.parametrize(
    "lines",
    [
        "Authorization: Bearer a\r\nAuthorization: Bearer b",
        "Last-Event-ID: 1\r\nLast-Event-ID: 2",
        "Origin: http://localhost\r\nOrigin: http://pages.example",
        "Content-Length: 5\r\nTransfer-Encoding: chunked",
    ],
)
def test_headers_that_contradict_each_other_are_refused(web, lines):
    with web.socket() as sock:
        sock.sendall(f"GET /openapi.json HTTP/1.1\r\nHost: localhost\r\n{lines}\r\n\r\n".encode())
        assert error_on(sock) == (400, "bad_request")


def test_body_that_would_be_ignored_or_misread_is_refused(web):
    assert "unknown field `partition`" in web.error(400, "DELETE", "/v1/topics/t", {"partition": 1})["message"]
    assert "unknown field `from`" in web.error(400, "GET", records_path("t"), {"from": 5})["message"]
    for empty in (b"{}", b"null"):
        web.error(503, "DELETE", "/v1/topics/t", empty)
    packed = gzip.compress(b'{"records": [{"value": ""}]}')
    assert "'gzip'" in web.error(400, "POST", APPEND, packed, headers={"Content-Encoding": "gzip"})["message"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("records", "most", "limit"),
    [
        (lambda n: [{"value": ""}] * n, 65_536, "65,536"),
        (lambda n: [{"value": "", "headers": [{"name": ""}] * n}], 262_144, "262,144"),
        (lambda n: [{"key": "k", "value": "x" * (n - 1)}], 4 * MIB, "4 MiB"),
        (
            lambda n: [{"value": "x" * (4 * MIB)}, {"value": "x" * n}],
            4 * MIB - 2 * 24 - BATCH_OVERHEAD_BYTES,
            "8 MiB",
        ),
    ],
    ids=["records", "headers", "record", "batch"],
)
def test_request_just_past_a_limit_gets_413_and_one_at_it_is_sent_on(web, records, most, limit):
    error = web.error(413, "POST", APPEND, {"records": records(most + 1)})
    assert (error["code"], error["outcome"]) == ("too_large", "not_written")
    assert limit in error["message"]
    assert "cannot reach a broker" in web.error(503, "POST", APPEND, {"records": records(most)})["message"]


@pytest.mark.parametrize("token", [{}, {"Authorization": "Bearer checked-before-any-route"}])
def test_outage_is_a_stream_that_ends_so_that_an_event_source_reconnects(web, token):
    with web.events(records_path("t"), {"Last-Event-ID": "7", **token}) as blocks:
        [last] = blocks
    assert (last["id"], last["event"], last["data"]["error"]["code"]) == ("7", "error", "unavailable")
    web.error(503, "GET", records_path("t"), headers={"Accept": "text/event-stream;q=0, */*", **token})
    web.error(503, "GET", "/v1/topics", headers={"Accept": "text/event-stream", **token})


def test_every_other_failure_is_json_too(web, monkeypatch):
    assert "/openapi.json" in web.error(404, "GET", "/v1/topic")["message"]
    assert "POST" in web.error(405, "PUT", APPEND)["message"]
    assert "not a topic name" in web.error(400, "GET", "/v1/topics/a%2Fb")["message"]
    assert (
        "cannot reach a broker"
        in web.error(503, "POST", APPEND, b'\xef\xbb\xbf{"records": [{"value": ""}]}')["message"]
    )
    monkeypatch.setattr(app, "document", None)
    assert web.error(500, "GET", "/openapi.json")["outcome"] == "unknown"


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://pages.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.example:7480", "Origin": "http://rebound.example:7480"},
        {"Host": "127.0.0.1.example"},
    ],
)
def test_web_page_of_another_origin_is_refused(web, headers):
    assert web.error(403, "POST", APPEND, {"records": [{"value": ""}]}, headers=headers)["code"] == "forbidden"


def test_own_origin_is_served_and_insecure_allows_any_host_name(web):
    for headers in [{"Origin": web.url, "Sec-Fetch-Site": "same-origin"}, {"Host": "localhost:1"}, {"Host": "[::1]"}]:
        assert "paths" in web.get("/openapi.json", headers=headers)
    with listening(free_addresses(1)[0], any_host=True) as insecure:
        assert "paths" in insecure.get("/openapi.json", headers={"Host": "log.example"})
        insecure.error(403, "GET", "/openapi.json", headers={"Host": "log.example", "Origin": "http://pages.example"})


def test_large_body_is_refused_before_it_has_arrived(web):
    head = f"POST {APPEND} HTTP/1.1\r\nHost: localhost\r\n".encode()
    with web.socket() as sock:
        sock.sendall(head + b"Content-Length: %d\r\n\r\n" % (16 * MIB + 1))
        assert error_on(sock) == (413, "too_large")
    with web.socket() as sock:
        sock.sendall(head + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n" % (99 * MIB) + bytes(16 * MIB + 1))
        assert error_on(sock) == (413, "too_large")
    assert "16 MiB" in web.error(413, "POST", APPEND, bytes(24 * MIB))["message"]


def test_bodies_share_a_budget_and_cannot_keep_it(web, monkeypatch):
    def status_of_a_post():
        with web.socket() as sock:
            sock.sendall(head + bytes(1000))
            return error_on(sock)[0]

    monkeypatch.setattr(gate, "ROOM_TIMEOUT_S", 0.05)
    monkeypatch.setattr(gate, "COPIES", 2**20)
    head = f"POST {APPEND} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\n".encode()
    with web.socket() as slow:
        slow.sendall(head + bytes(999))
        web.get("/openapi.json")  # by whose end those bytes have been taken in
        wait_until(lambda: status_of_a_post() == 503)
        monkeypatch.setattr(memory, "_STALLED_CHECKS", 0)
        assert error_on(slow) == (408, "too_slow")
    monkeypatch.undo()
    wait_until(lambda: status_of_a_post() == 400)
    monkeypatch.setattr(gate, "BODY_TIMEOUT_S", 0.01)
    with web.socket() as slow:
        slow.sendall(head)
        assert error_on(slow) == (408, "too_slow")


def test_broken_upgrade_ends_only_its_own_connection(web, caplog):
    with web.connection() as bystander:
        for upgrade in [b"h2c\r\nHTTP2-Settings: AAA", b"websocket", b"h2c\r\nHTTP2-Settings: \xff"]:
            with web.socket() as sock:
                sock.sendall(
                    b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: upgrade\r\nUpgrade: %b\r\n\r\n" % upgrade
                )
                assert sock.recv(1000).startswith(b"HTTP/1.1 ")
            bystander.request("GET", "/openapi.json")
            assert "paths" in json.load(bystander.getresponse())
    wait_until(lambda: "closed an HTTP connection" in caplog.text)


def test_client_that_does_not_read_is_dropped_and_cannot_delay_a_stop(monkeypatch):
    def stalled(web):
        sock = web.socket()
        sock.sendall(b"GET /openapi.json HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert sock.recv(1)
        return sock

    monkeypatch.setattr(app, "document", lambda _: "x" * 32 * MIB)
    ended, serve = [], connections.Connections.serve

    async def serve_and_note(self, stream):
        try:
            await serve(self, stream)
        finally:
            ended.append(stream)

    monkeypatch.setattr(connections.Connections, "serve", serve_and_note)
    with listening(free_addresses(1)[0]) as web:
        monkeypatch.setattr(connections, "STALL_S", 0.2)
        with stalled(web):
            wait_until(lambda: ended)
        monkeypatch.setattr(connections, "STALL_S", 10_000)
        sock = stalled(web)
    sock.close()
    assert len(ended) == 2
