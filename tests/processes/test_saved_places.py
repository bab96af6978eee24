"""Checkpoints, sources and resets through the command line and HTTP."""

import json

import pytest

from .support import call, failure, new_name, run_json
from .web import next_record, records_path

pytestmark = pytest.mark.thorough


def test_page_and_stream_resume_from_a_checkpoint_until_the_topic_is_made_again(cluster, client, topic, web):
    client.append_batch(topic, ["a", "b"])
    saved = web.get(records_path(topic, "limit=1"))["checkpoint"]
    with web.events(records_path(topic)) as blocks:
        assert next(block for block in blocks if "data" in block)["id"] == saved
    assert [it["value"] for it in web.get(records_path(topic, f"from={saved}"))["records"]] == ["b"]
    with web.events(records_path(topic), {"Last-Event-ID": saved}) as blocks:
        assert next_record(blocks)["value"] == "b"
    assert call("read", topic, "--from", saved, server=cluster.address).stdout.split() == [b"b"]

    client.delete_topic(topic)
    client.create_topic(topic)
    client.append_batch(topic, ["x", "y"])
    assert web.error(409, "GET", records_path(topic, f"from={saved}"))["code"] == "stale_checkpoint"
    resuming = {"Accept": "text/event-stream", "Last-Event-ID": saved}
    assert web.error(409, "GET", records_path(topic), headers=resuming)["code"] == "stale_checkpoint"
    assert "made again" in failure("read", topic, "--from", saved, by=call, server=cluster.address)


def test_sources_hold_back_growth_and_are_listed_and_forgotten(cluster, client, topic, web):
    at, path = {"by": call, "server": cluster.address}, f"/v1/topics/{topic}"
    for name in ("a/1", "b"):
        client.append(topic, "v", source=name, sequence=4)
    listed = [{"name": name, "partition": 0, "sequence": 4} for name in ("a/1", "b")]
    assert run_json("source", "list", topic, **at) == web.get(f"{path}/sources")["sources"] == listed
    assert "it has sources" in failure("topic", "alter", topic, "--partitions", 2, **at)
    assert "it has sources" in web.error(400, "PATCH", path, {"partitions": 2})["message"]
    call("topic", "alter", topic, "--partitions", 2, "--force", server=cluster.address)
    assert web.call("PATCH", path, {"partitions": 3, "force": True})["partitions"] == 3

    assert web.call("POST", f"{path}/sources/forget", {"names": ["a/1", "c"]}) == {"forgotten": ["a/1"]}
    assert "has no source c" in failure("source", "forget", topic, "c", **at)
    call("source", "forget", topic, "b", server=cluster.address)
    assert client.sources(topic) == []


def test_reset_says_that_it_made_a_group_and_names_the_near_match(cluster, client, topic, web):
    def reset(name):
        return call("group", "reset", name, "--topic", topic, "--to", "latest", server=cluster.address).stderr

    name = f"invoices for {new_name()}"
    client.reset_group(name, topic, to="latest")
    assert "made" not in reset(name)
    assert f"made a new group {name[1:]}" in (said := reset(name[1:])) and f"did you mean {name}?" in said
    client.delete_group(name[1:])
    with web.connection() as connection:
        body = json.dumps({"topic": topic, "to": "latest"})
        connection.request("POST", f"/v1/groups/{name[1:].replace(' ', '%20')}/reset", body)
        headers = connection.getresponse().headers
    assert headers["Quorumlog-Group-Created"] == "true"
    assert headers["Quorumlog-Similar-Groups"] == name.replace(" ", "%20")
