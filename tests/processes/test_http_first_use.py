"""Over HTTP, a read makes a topic on its first use, and never one that has been deleted."""

import json

import pytest

from quorumlog.tools.local_cluster import ProcessCluster

from .support import wait_until
from .web import Web, records_path

pytestmark = pytest.mark.thorough

STREAM = {"Accept": "text/event-stream"}


def test_no_read_brings_back_a_deleted_topic():
    def names():
        return [topic["name"] for topic in web.get("/v1/topics")["topics"]]

    with ProcessCluster(1, settings={"auto_create_topics": True}, http=True) as cluster:
        web = Web(cluster.url_of(1))
        web.error(404, "GET", records_path("plain"))
        web.error(404, "GET", records_path("resumed", "from=5&wait=1"))
        web.error(404, "GET", records_path("resumed"), headers=STREAM | {"Last-Event-ID": "-1"})
        with web.connection() as poll, web.events(records_path("streamed")) as blocks:
            poll.request("GET", records_path("polled", "from=0&wait=300"))
            wait_until(lambda: names() == ["polled", "streamed"])
            for name in names():
                web.call("DELETE", f"/v1/topics/{name}", status=204)
            assert json.load(poll.getresponse())["error"]["code"] == "topic_not_found"
            assert list(blocks)[-1]["data"]["error"]["code"] == "topic_not_found"
        cluster.stop(1)
        cluster.start(1)
        for query in ("from=0&wait=1", "from=latest&wait=1", "wait=1"):
            assert "has been deleted" in web.error(404, "GET", records_path("polled", query))["message"]
        web.error(404, "GET", records_path("streamed"), headers=STREAM)
        assert names() == []
        web.append("polled", "again")
        assert names() == ["polled"]
