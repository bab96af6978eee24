"""What the HTTP API's routes do."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import ANY
from urllib.parse import quote, urlencode

from quorumlog import Event
from quorumlog.gateway.http import events, reads
from quorumlog.protocol.partitioner import partition_for_key

from .support import new_name, run, values, wait_until, wait_until_settled
from .web import BINARY, TEXT, listening, next_record, records_path

BASE64 = base64.b64encode(BINARY).decode()


def positions(answer):
    return [it["position"] for it in answer.get("acks") or answer["records"]]


def test_topic_is_created_described_altered_and_deleted(web):
    name = new_name()
    path = f"/v1/topics/{name}"
    made = web.call("POST", "/v1/topics", {"name": name, "partitions": 2, "retention_ms": 60_000}, status=201)
    assert (made["partitions"], made["replicas"], made["retention_ms"]) == (2, 3, 60_000)
    assert web.error(409, "POST", "/v1/topics", {"name": name})["code"] == "topic_exists"
    assert web.get("/v1/topics") == {"topics": [made]}
    assert [it["partition"] for it in web.get(path)["partition_status"]] == [0, 1]
    assert [it["topic"] for it in web.get("/v1/status")["partitions"]] == [name, name]
    assert web.call("PATCH", path, {"retention_bytes": 9000}) == made | {"retention_bytes": 9000}
    assert web.call("PATCH", path, {"retention_ms": None}) == made | {"retention_bytes": 9000, "retention_ms": None}
    web.call("DELETE", path, status=204)
    for method, missing in [("GET", path), ("DELETE", path), ("GET", records_path(name))]:
        assert web.error(404, method, missing)["code"] == "topic_not_found"


def test_topic_gains_partitions_and_changes_its_replicas(web):
    made = web.call("POST", "/v1/topics", {"name": new_name(), "replicas": 1}, status=201)
    path = f"/v1/topics/{made['name']}"
    assert web.call("PATCH", path, {"partitions": 2}) == made | {"partitions": 2}
    assert web.call("PATCH", path, {"replicas": 2}) == made | {"partitions": 2, "replicas": 2}
    wait_until(lambda: [len(it["in_sync"]) for it in web.get(path)["partition_status"]] == [2, 2])
    for field, number, why in [
        ("partitions", 1, "can only grow"),
        ("replicas", 4, "each replica needs a broker"),
        *((field, number, field) for field in ("partitions", "replicas") for number in (0, None)),
    ]:
        assert why in web.error(400, "PATCH", path, {field: number})["message"]
    assert (web.get(path)["partitions"], web.get(path)["replicas"]) == (2, 2)
    web.call("DELETE", path, status=204)


def test_binary_and_non_ascii_data_survive_every_route(cluster, client, web):
    topic = client.create_topic(new_name(), index_keys=True).name
    headers = (("ünï", TEXT.encode()), ("raw", BINARY), ("raw", None), ("", b""))
    json_headers = [
        {"name": "ünï", "value": TEXT},
        {"name": "raw", "value_base64": BASE64},
        {"name": "raw", "value": None},
        {"name": "", "value": ""},
    ]
    native = [
        (BINARY, TEXT.encode(), headers, 1),
        (TEXT.encode(), BINARY, (), 2),
        (None, b"", (), 3),
        (b"", None, (), 4),
    ]
    as_json = [
        {"key_base64": BASE64, "value": TEXT, "headers": json_headers, "timestamp": 1},
        {"key": TEXT, "value_base64": BASE64, "headers": [], "timestamp": 2},
        {"key": None, "value": "", "headers": [], "timestamp": 3},
        {"key": "", "value": None, "headers": [], "timestamp": 4},
    ]
    web.append(topic, *as_json)
    client.append_batch(topic, [Event(value, key, *rest) for key, value, *rest in native])

    expected = [it | {"partition": 0, "position": position} for position, it in enumerate(as_json * 2)]
    assert [(it.key, it.value, it.headers, it.timestamp) for it in client.read(topic)] == native * 2
    assert web.get(records_path(topic)) == {"records": expected, "next": 8, "checkpoint": ANY}
    with web.events(records_path(topic, "limit=8")) as blocks:
        assert [block["data"] for block in blocks if "data" in block] == expected
    assert list(map(json.loads, run("read", topic, "--json", server=cluster.address).stdout.splitlines())) == expected
    assert "+" in BASE64
    for query, first in [(f"key_base64={BASE64}", 0), (urlencode({"key": TEXT}), 1), ("key=", 3)]:
        assert web.get(records_path(topic, query))["records"] == expected[first::4]


def test_records_go_to_their_keys_partitions_with_an_ack_each(client, web):
    topic = client.create_topic(new_name(), partitions=3).name
    keys = [f"key-{n % 7}" for n in range(20)]
    records = [{"key": key, "value": str(n)} for n, key in enumerate(keys)]
    acks = web.append(topic, *records, "20", {"value": "21", "partition": 2, "key": "key-0"})["acks"]
    homes = [partition_for_key(key.encode(), 3) for key in keys]
    assert len(set(homes)) == 3
    assert [ack["partition"] for ack in acks] == [*homes, homes[0], 2]
    stored = {int(it.value): {"partition": it.partition, "position": it.position} for it in client.read(topic)}
    assert acks == [stored[n] for n in range(22)]

    for wrong in [{"expected_position": 0}, {"source": "s", "sequence": 1}]:
        assert "span several" in web.append(topic, *records, status=400, **wrong)["error"]["message"]
    assert (
        "partitions 0-2" in web.append(topic, *records, {"value": "", "partition": 3}, status=400)["error"]["message"]
    )
    assert web.append(topic, *records, "x" * (4 * 2**20 + 1), status=413)["error"]["code"] == "too_large"
    assert len(values(client, topic)) == 22
    assert {ack["partition"] for ack in web.append(topic, *records, partition=1)["acks"]} == {1}


def test_conditions_and_sources_hold(client, web):
    topic = client.create_topic(new_name(), partitions=2, index_keys=True).name
    home, record = partition_for_key(b"cart", 2), {"key": "cart", "value": "x"}
    assert positions(web.append(topic, record, record, expected_version=0)) == [0, 1]
    for stale in [{"expected_version": 1}, {"expected_position": 1}]:
        error = web.append(topic, record, status=409, **stale)["error"]
        assert (error["code"], error["outcome"], error["actual"]) == ("position_conflict", "not_written", 2)
    assert positions(web.append(topic, record, source="outbox", sequence=7, expected_position=2)) == [2]
    again = web.append(topic, record, source="outbox", sequence=7)
    assert again == {"acks": [{"partition": home, "position": None, "duplicate": True}]}
    assert positions(web.get(f"/v1/topics/{topic}/records?key=cart")) == [0, 1, 2]
    assert f"on partition {home}" in web.error(400, "GET", records_path(topic, "key=cart", 1 - home))["message"]
    assert "has 2 partitions" in web.error(400, "GET", f"/v1/topics/{topic}/records")["message"]


def test_pages_begin_anywhere_and_say_where_to_go_on(client, topic, web, monkeypatch):
    def page(query):
        answer = web.get(records_path(topic, query))
        return positions(answer), answer["next"]

    assert page("") == ([], 0)
    client.append_batch(topic, [Event("x" * 1000, timestamp=n * 1000) for n in range(5)])
    assert page("from=1&limit=2") == ([1, 2], 3)
    assert page("from=1970-01-01T01:00:03+01:00") == ([3, 4], 5)
    assert page("from=5") == page("from=latest&wait=0.01") == page("from=2999-01-01T00:00:00Z") == ([], 5)
    error = web.error(416, "GET", records_path(topic, "from=6"))
    assert (error["code"], error["start"], error["end"]) == ("position_out_of_range", 0, 5)
    assert web.error(404, "GET", records_path(topic, partition=1))["code"] == "partition_not_found"
    monkeypatch.setattr(reads, "MAX_PAGE_BYTES", 1500)
    assert page("from=earliest") == ([0, 1], 2)


def test_long_poll_answers_with_the_next_record_and_ends_when_its_client_leaves(client, topic, web, monkeypatch):
    services, wait = set(), reads.HttpService.wait
    monkeypatch.setattr(reads.HttpService, "wait", lambda self, seconds: services.add(self) or wait(self, seconds))

    def waiting():
        return any(service._waits for service in list(services))

    with ThreadPoolExecutor(1) as threads:
        answer = threads.submit(web.get, records_path(topic, "from=latest&wait=300"))
        wait_until(waiting)
        client.append(topic, "news")
        assert (positions(answer.result()), answer.result()["next"]) == ([0], 1)
    with web.connection() as connection:
        connection.request("GET", records_path(topic, "from=1&wait=300"))
        wait_until(waiting)
    wait_until(lambda: not waiting())


def test_stream_resumes_keeps_alive_and_ends_with_its_error(client, topic, web, monkeypatch):
    monkeypatch.setattr(events, "KEEP_ALIVE_S", 0.01)
    path = records_path(topic, "from=latest")
    with web.events(path) as blocks:
        last_id = next(blocks)["id"]
        assert next(blocks) == next(blocks) == {"": "keep-alive"}
    client.append_batch(topic, ["a", "b"])
    with web.events(path, {"Last-Event-ID": last_id}) as blocks:
        assert next_record(blocks)["value"] == "a"
    with web.events(path, {"Last-Event-ID": "0"}) as blocks:
        assert next_record(blocks)["value"] == "b"
        client.append(topic, "c")
        assert next_record(blocks)["value"] == "c"
        client.delete_topic(topic)
        *_, last = blocks
    assert (last["event"], last["data"]["error"]["code"]) == ("error", "topic_not_found")
    assert web.error(404, "GET", path, headers={"Accept": "text/event-stream"})["code"] == "topic_not_found"


def test_group_is_listed_described_reset_and_deleted(client, topic, web):
    name = "büro/reset"
    path = "/v1/groups/" + quote(name, safe="")
    client.append_batch(topic, ["a", "b", "c"])
    web.call("POST", f"{path}/reset", {"topic": topic, "to": 1}, status=204)
    assert {"name": name, "state": "empty"} in web.get("/v1/groups")["groups"]
    assert (web.get(path)["lag"], web.get(path)["partitions"][0]["position"]) == (2, 1)
    assert [(it["topic"], it["position"]) for it in web.get(f"{path}/positions")["partitions"]] == [(topic, 1)]
    with client.consumer(topic, group=name) as consumer:
        assert next(iter(consumer)).value == b"b"
        assert "member" in web.error(400, "DELETE", path)["message"]
    web.error(416, "POST", f"{path}/reset", {"topic": topic, "to": 4})
    web.call("POST", f"{path}/reset", {"topic": topic, "to": "latest"}, status=204)
    assert web.get(path)["lag"] == 0
    web.call("DELETE", path, status=204)
    assert web.error(404, "GET", path)["code"] == "group_not_found"


def test_unknown_outcome_is_told_from_not_written(cluster, client):
    topic = client.create_topic(new_name(), replicas=1).name
    holder = wait_until_settled(client, topic)[0].leader
    with listening(cluster.address_of(holder), timeout_s=0.5) as web:

        def attempt():
            with web.connection() as connection:
                connection.request("POST", f"/v1/topics/{topic}/records", '{"records": [{"value": "x"}]}')
                response = connection.getresponse()
                error = json.load(response).get("error", {})
            return response.status, error.get("code"), error.get("outcome")

        wait_until(lambda: attempt()[0] == 200)
        cluster.pause(holder)
        assert attempt() == (504, "outcome_unknown", "unknown")
        wait_until(lambda: attempt() == (503, "unavailable", "not_written"))
    cluster.resume(holder)
