"""The dashboard of a built wheel, in headless Chromium."""

import re
import shutil
import sys
import threading

import pytest

from quorumlog import Client, Event
from quorumlog.broker.local_cluster import LocalCluster
from tests.cluster.support import PATIENCE_S, check_logs, connect
from tests.cluster.web import free_addresses, serving_http
from tests.test_packaging import call, wheel

pytestmark = pytest.mark.thorough

MARKUP = '<script>window.ran = 1</script><img src=x onerror="window.ran = 1">'
GROUP = "<b>bill/ing</b>?#"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", wheel(scratch), cwd=scratch)
    return scratch / "site"


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=1000 * PATIENCE_S)
    return expect


@pytest.fixture
def page(installed, monkeypatch):
    """Brokers that start after this run the wheel. No script may fail, and the policy must have nothing to refuse."""
    from playwright.sync_api import sync_playwright

    monkeypatch.setenv("PYTHONPATH", str(installed))
    monkeypatch.chdir(installed)
    faults = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS).new_page()
        page.set_default_timeout(1000 * PATIENCE_S)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda it: "Failed to load resource" in it.text or faults.append(it.text))
        yield page
    assert faults == []


def test_cluster_is_shown_and_records_stay_text(page, expect, installed):
    with (installed / "quorumlog/gateway/http/static/style.css").open("a") as style:
        style.write("h1 { --source: wheel }")
    with LocalCluster(3, http=True) as cluster, connect(cluster.address) as log:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        policy = page.goto(cluster.url_of(1)).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        expect(page.locator("h1")).to_have_css("--source", "wheel")
        expect(page.locator("#map")).to_contain_text("No topics yet")

        log.create_topic("orders", partitions=3)
        log.append_batch("orders", [f"record {n}" for n in range(70)], partition=1)
        log.append_batch("orders", [Event(MARKUP, key=MARKUP, headers=[(MARKUP, MARKUP)]), b"\xff\0"], partition=1)
        log.reset_group(GROUP, "orders", to="earliest")
        expect(page.locator("#totals")).to_have_text("1 topic · 3 partitions · 72 records")
        expect(page.locator("#verdict")).to_have_text("healthy")
        expect(page.locator("#map .leader")).to_have_count(3)
        expect(page.locator("#map .follower")).to_have_count(6)
        expect(page.locator("#groups td")).to_have_text([GROUP, "empty", "orders", "0", "72"])

        rows = page.locator("#records tr")
        page.click('button[value="orders/1"]')
        expect(rows).to_have_count(50)
        expect(rows.first).to_contain_text("base64 /wA=")
        expect(rows.nth(1).locator("bdi")).to_have_text(4 * [MARKUP])
        assert page.locator("main script, main img").count() == 0 and page.evaluate("window.ran") is None
        page.click("#older")
        expect(page.locator("#records-note")).to_have_text("orders/1: positions 0 to 21")
        page.fill("#from", "yesterday")
        page.press("#from", "Enter")
        expect(page.locator("#records-note")).to_contain_text("from must be a position")

        page.click("#tail")
        expect(page.locator("#records-note")).to_have_text("orders/1: following")
        page.evaluate(
            "new MutationObserver(() => window.peak = Math.max(window.peak ?? 0, parseInt(rate.textContent)))"
            ".observe(rate, {childList: true})"
        )
        log.append_batch("orders", 99 * ["filler"] + ["just now"], partition=1)
        expect(rows.first).to_contain_text("just now")
        expect(page.locator("#totals")).to_contain_text("172 records")
        assert page.evaluate("window.peak") > 0

        cluster.kill(3)
        expect(page.locator("#verdict")).to_have_text("degraded")
        expect(page.locator("#problems")).to_contain_text("broker 3 is down")
        expect(page.locator("#map .down")).to_have_count(3)
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        cluster.kill(1)
        expect(page.locator("#outage")).to_contain_text("does not answer")
        assert all(url.startswith(f"{cluster.url_of(1)}/") for url in requested)
        check_logs(cluster)


def test_token_is_asked_for_and_a_thousand_partitions_are_mapped(page, expect, tmp_path):
    token, tokens = "a1" * 32, tmp_path / "tokens.toml"
    tokens.write_text(f'peer_secret = "{"b2" * 32}"\n[tokens.admin]\nsecret = "{token}"\nadmin = ["*"]\n')
    tokens.chmod(0o600)
    listen, http = free_addresses(2)
    with (
        serving_http("serve", listen, http, "--data", tmp_path / "data", "--token-file", tokens) as (broker, web),
        Client(listen, token=token, timeout=PATIENCE_S) as log,
    ):
        threading.Thread(target=broker.stderr.read, daemon=True).start()  # or a thousand elections would fill the pipe
        log.create_topic("wide", partitions=999)
        log.create_topic("narrow")
        log.append("wide", "far out", partition=998)
        assert page.request.get(f"{web.url}/metrics").status == 401
        metrics = page.request.get(f"{web.url}/metrics", headers={"authorization": f"Bearer {token}"}).text()
        assert re.search(r'^quorumlog_partition_records_total{partition="998",topic="wide"} 1', metrics, re.M)

        page.goto(web.url)
        page.fill("#token", "wrong")
        page.click("#login button")
        expect(page.locator("#refusal")).to_contain_text("does not know that token")
        page.fill("#token", f" {token} ")
        page.click("#login button")
        expect(page.locator("#map .leader")).to_have_count(1000)
        page.click('button[value="wide/998"]')
        expect(page.locator("#records")).to_contain_text("far out")
        page.reload()
        page.fill("#filter", "NAR")
        expect(page.locator("#map .leader")).to_have_count(1)
        page.check("#troubled")
        expect(page.locator("#map")).to_have_text("No partition matches.")
