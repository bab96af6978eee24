"""Three real brokers and a gateway with TLS and tokens, reached by the command, the clients and HTTP."""

import contextlib
import http.client
import json
import re
import ssl

import anyio
import pytest
import trustme

from quorumlog import AsyncClient, Client, Unauthenticated
from quorumlog.tools.local_cluster import ProcessCluster
from tests.processes.support import MAX_WAIT_S, call, check_logs, failure, wait_until
from tests.processes.web import Web, free_addresses, next_record, records_path, serving_http

from .keys import RIGHTS, SECRETS, TOKENS, WRONG, Keys, token_file

pytestmark = pytest.mark.thorough


class SecureWeb(Web):
    def __init__(self, url, ca):
        super().__init__(url)
        self.context = ssl.create_default_context(cafile=ca)

    def connection(self):
        return contextlib.closing(http.client.HTTPSConnection(*self.address, timeout=MAX_WAIT_S, context=self.context))

    def fetch(self, path, headers=()):
        with self.connection() as connection:
            connection.request("GET", path, headers=dict(headers))
            response = connection.getresponse()
            return response.status, response.getheader("www-authenticate"), response.read().decode()


def bearer(token):
    return {"Authorization": f"Bearer {TOKENS.get(token, token)}"}


class SecureCluster(ProcessCluster):
    def __init__(self, keys, settings=()):
        # A token in a broker's environment must not become that of HTTP's callers.
        secure = keys.tls | {"token_file": keys.tokens, "token": TOKENS["root"]}
        super().__init__(3, settings=secure | dict(settings), http=True)
        self.keys = keys

    def client(self, token="root", address=None):
        return Client(address or self.address, timeout=MAX_WAIT_S, token=TOKENS[token], tls=self.keys.ca)

    def _probe_client(self, address, timeout_s):
        return Client(address, timeout=timeout_s, token=TOKENS["root"], tls=self.keys.ca)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with SecureCluster(Keys(tmp_path_factory.mktemp("keys"), ["127.0.0.1"])) as cluster:
        with cluster.client() as root:
            for topic in ("orders", "payroll"):
                root.create_topic(topic)
                root.append(topic, "first")
        yield cluster
        check_logs(cluster)
        logs = "".join(cluster.log_file(n).read_text() for n in cluster.ids)
        assert not [secret for secret in SECRETS if secret in logs]


@pytest.fixture(scope="module", params=["broker", "gateway"])
def door(request, cluster):
    """A native address and an HTTP one."""
    keys = cluster.keys
    if request.param == "broker":
        follower = cluster.leader("orders") % 3 + 1
        yield cluster.address_of(follower), SecureWeb(cluster.url_of(follower), keys.ca)
        return
    listen, web = free_addresses(2)
    flags = ["--server", cluster.address, "--tls-cert", keys.cert, "--tls-key", keys.key, "--tls-ca", keys.ca]
    with serving_http("gateway", listen, web, *flags) as (process, plain):
        yield listen, SecureWeb(plain.url, keys.ca)
        process.terminate()
        log = process.stderr.read().decode()
    assert "Traceback" not in log and not [secret for secret in SECRETS if secret in log]


def test_commands_are_served_or_told_why_not(cluster, door, tmp_path, monkeypatch):
    options, ca = {"server": door[0], "by": call}, ["--tls-ca", cluster.keys.ca]
    (file := tmp_path / "token").write_text(f"\ufeff{TOKENS['reader']}\r\n")
    (lines := tmp_path / "lines").write_text("x\n")
    assert call("read", "orders", "--limit", 1, *ca, "--token-file", file, server=door[0]).stdout == b"first\n"
    assert "no write right" in failure("append", "orders", lines, *ca, "--token-file", file, **options)
    assert "needs a token, and none was given: pass --token-file" in failure("status", *ca, **options)
    assert "speaks only TLS" in failure("status", **options)
    assert "certificate is not trusted" in failure("status", "--tls", **options)
    monkeypatch.setenv("QUORUMLOG_TLS_CA", str(cluster.keys.ca))
    monkeypatch.setenv("QUORUMLOG_TOKEN", WRONG)
    assert "not in the brokers' token file" in failure("status", **options)
    monkeypatch.setenv("QUORUMLOG_TOKEN", TOKENS["root"])
    status = call("status", "--json", server=door[0]).stdout.decode()
    assert "payroll" in status and not [secret for secret in SECRETS if secret in status]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_large_records_cross_tls_both_ways_at_once(cluster, door, backend):
    values = [ssl.RAND_bytes(3 << 20) for _ in range(4)]

    async def main():
        async with AsyncClient(door[0], timeout=MAX_WAIT_S, token=TOKENS["team"], tls=door[1].context) as client:
            await client.create_topic("team.large")
            async with client.producer("team.large") as producer:
                following = client.read("team.large", follow=True, limit=len(values))
                for value in values:
                    await producer.send(value)
                assert [record.value async for record in following] == values
            await client.delete_topic("team.large")

    anyio.run(main, backend=backend)


def test_http_passes_each_callers_token_on(door):
    web, path, body = door[1], "/v1/topics/orders/records", {"records": [{"value": "x"}]}
    for headers, reason in (
        ({}, "needs a token"),
        (bearer(WRONG), "not in the brokers'"),
        (bearer("a b"), "malformed"),
    ):
        for route in ("/v1/topics", "/metrics"):
            status, challenge, text = web.fetch(route, headers)
            assert (status, challenge, json.loads(text)["error"]["code"]) == (401, "Bearer", "unauthenticated")
            assert reason in text and WRONG not in text
    assert "no write right" in web.error(403, "POST", path, body, headers=bearer("reader"))["message"]
    assert "no read right" in web.error(403, "GET", records_path("orders"), headers=bearer("writer"))["message"]
    assert [it["name"] for it in web.get("/v1/topics", headers=bearer("reader"))["topics"]] == ["orders"]
    with web.events(records_path("orders", "from=latest"), bearer("reader")) as events:
        web.call("POST", path, body, headers=bearer("writer"))
        assert next_record(events)["value"] == "x"
    for foreign in ({"Origin": "https://evil.example"}, {"Host": "evil.example"}):
        assert "are refused" in web.error(403, "GET", "/v1/topics", headers=bearer("root") | foreign)["message"]


def test_probes_need_no_token_and_metrics_one_that_monitors(door):
    web = door[1]
    assert web.get("/openapi.json")["components"]["securitySchemes"]["token"]["scheme"] == "bearer"
    wait_until(lambda: web.fetch("/health")[0] == web.fetch("/ready")[0] == 200)
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert web.fetch("/health", link)[0] == 200
    assert web.fetch("/health", link | {"Sec-Fetch-Dest": "iframe"})[0] == 403
    assert web.fetch("/v1/status", link | bearer("root"))[0] == 403
    assert web.fetch("/metrics", bearer("reader"))[0] == 403
    assert web.fetch("/metrics", bearer("watcher"))[0] == 200
    status, _, page = web.fetch("/")
    assert status == 200
    assert {web.fetch(f"/{path}")[0] for path in re.findall(r'"/?(dashboard/[^"]+)"', page)} == {200}


def test_https_refuses_plain_http_and_is_refused_by_who_does_not_trust_it(door):
    assert "use https://" in Web(door[1].url).error(400, "GET", "/v1/topics")["message"]
    with pytest.raises(ssl.SSLCertVerificationError):
        SecureWeb(door[1].url, None).get("/v1/topics")


def test_files_are_followed_without_a_restart(cluster):
    keys, web = cluster.keys, SecureWeb(cluster.url_of(1), cluster.keys.ca)

    def certificate():
        return ssl.PEM_cert_to_DER_cert(ssl.get_server_certificate(web.address))

    with cluster.client("writer") as writer, cluster.client("watcher") as watcher:
        watcher.topics()
        first = writer.append("orders", "x").position
        keys.trust(keys.authority, trustme.CA())
        keys.issue(keys.authority)
        keys.tokens.write_text(token_file({name: text for name, text in RIGHTS.items() if name != "watcher"}))
        wait_until(lambda: certificate() == ssl.PEM_cert_to_DER_cert(keys.cert.read_text()))
        wait_until(lambda: web.fetch("/metrics", bearer("watcher"))[0] == 401)
        with pytest.raises(Unauthenticated):
            wait_until(lambda: not watcher.topics())
        assert writer.append("orders", "x").position == first + 1
    web.get("/v1/topics", headers=bearer("reader"))
