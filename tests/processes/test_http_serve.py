"""HTTP from a broker's own process, and from other programs."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import ANY

import pytest

from quorumlog.tools.local_cluster import ProcessCluster

from .support import MAX_WAIT_S, check_logs, failure
from .web import Web, blocks_of, free_addresses, next_record, records_path, serving_http


def test_broker_says_which_partitions_were_written_and_stops_with_streams_open(tmp_path):
    flags = ["--data", tmp_path, "--validator", "validators:by_first_word"]
    with serving_http("serve", *free_addresses(2), *flags, cwd=Path(__file__).parent) as (broker, web):
        web.call("POST", "/v1/topics", {"name": "t", "partitions": 3}, status=201)
        records = [{"value": value, "partition": n % 3} for n, value in enumerate(["a", "b", "skip", "c", "error"])]
        answer = web.append("t", *records, status=424)
        assert (answer["error"]["code"], answer["error"]["outcome"]) == ("partly_written", "partial")
        assert [ack["position"] for ack in answer["acks"]] == [0, None, None, 1, None]
        [failed] = answer["failed"]
        assert (failed["partition"], failed["records"], failed["error"]["outcome"]) == (1, [1, 4], "not_written")
        assert [web.get(records_path("t", partition=n))["next"] for n in range(3)] == [2, 0, 0]
        answer = web.append("t", *({"value": "error", "partition": n} for n in range(2)), status=400)
        assert (answer["error"]["code"], len(answer["failed"])) == ("rejected", 2)

        with web.connection() as poll:
            poll.request("GET", records_path("t", "from=2&wait=300"))
            with web.events(records_path("t", "from=1")) as blocks:
                assert next_record(blocks)["value"] == "c"
                broker.terminate()
                assert list(blocks) == []
            assert json.load(poll.getresponse()) == {"records": [], "next": 2, "checkpoint": ANY}
        assert broker.wait(MAX_WAIT_S) == 0
        assert b"Traceback" not in broker.stderr.read()


def test_http_port_in_use_stops_the_broker_before_it_touches_the_disk(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        taken = f"127.0.0.1:{holder.getsockname()[1]}"
        line = failure("serve", "--listen", *free_addresses(1), "--http", taken, cwd=tmp_path)
    assert f"{taken}: the port is in use" in line
    assert "--http" in line
    assert os.listdir(tmp_path) == []


def test_broker_without_http_loads_none_of_it():
    code = (
        "import sys, quorumlog.broker.process.main; sys.exit('starlette' in sys.modules or 'hypercorn' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture(scope="module")
def url():
    with ProcessCluster(1, http=True) as cluster:
        yield cluster.url_of(1)
        check_logs(cluster)


@pytest.mark.thorough
@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_curl_alone_creates_a_topic_appends_reads_and_tails(url, version):
    curl, topic = ["curl", "-q", "--noproxy", "*", "-sSfN", version], version.strip("-")
    records = f"{url}/v1/topics/{topic}/partitions/0/records"

    def call(*arguments):
        return json.loads(subprocess.run([*curl, *arguments], stdout=subprocess.PIPE, check=True).stdout)

    def append(value):
        return call(f"{url}/v1/topics/{topic}/records", "-d", '{"records": [{"value": "%s"}]}' % value)  # noqa: UP031

    assert call(f"{url}/v1/topics", "-d", json.dumps({"name": topic}))["name"] == topic
    assert append("café") == {"acks": [{"partition": 0, "position": 0}]}
    assert [it["value"] for it in call(records)["records"]] == ["café"]
    with subprocess.Popen([*curl, "-H", "Accept: text/event-stream", records], stdout=subprocess.PIPE) as tail:
        try:
            blocks = blocks_of(tail.stdout)
            assert next_record(blocks)["value"] == "café"
            append("地震")
            assert next_record(blocks)["value"] == "地震"
        finally:
            tail.kill()


# A long poll is valid, and would only make the run slow.
_SCHEMATHESIS = """
[parameters]
"query.wait" = 0
"""


@pytest.mark.thorough
def test_schemathesis_finds_no_server_error_and_no_answer_that_the_document_omits(url, tmp_path):
    web = Web(url)
    web.call("POST", "/v1/topics", {"name": "orders", "index_keys": True}, status=201)
    web.append("orders", {"key": "k", "value": "v", "headers": [{"name": "n", "value_base64": "/w=="}]})
    web.call("POST", "/v1/groups/billing/reset", {"topic": "orders", "to": 0}, status=204)
    (tmp_path / "schemathesis.toml").write_text(_SCHEMATHESIS)
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json", f"--checks={checks}"]
    command += ["--seed=1", "--max-examples=20", "--phases=examples,coverage,fuzzing", "--generation-database=none"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"no_proxy": "*"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
