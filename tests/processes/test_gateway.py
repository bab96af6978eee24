"""`quorumlog gateway`, for clients that reach nothing else."""

import base64
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from quorumlog import Client, Unavailable
from quorumlog.net.connection import Connection

from .support import MAX_WAIT_S, Load, connect, new_name, started, values, wait_until, wait_until_settled
from .web import BINARY, TEXT, free_addresses, next_record, records_path, serving_http


@pytest.fixture
def dialled(monkeypatch):
    """Every address that a client of this process has tried since the last `clear`."""
    addresses, open_connection = set(), Connection.open

    def note(connect, address, *rest):
        addresses.add(str(address))
        return open_connection(connect, address, *rest)

    monkeypatch.setattr(Connection, "open", note)
    return addresses


def test_client_does_everything_through_the_gateway(cluster, dialled):
    address, http = free_addresses(2)
    gateway = serving_http("gateway", address, http, "--server", cluster.address_of(2))
    with gateway as (process, web), connect(address) as client:
        topic = client.create_topic(new_name(), partitions=3, index_keys=True)
        with client.read(topic.name, follow=True) as follower:
            ack = client.append(topic.name, TEXT, key=BINARY, headers=[("ü", BINARY)], expected_version=0)
            record = next(follower)
        assert (record.key, record.value, record.headers) == (BINARY, TEXT.encode(), (("ü", BINARY),))
        encoded = base64.b64encode(BINARY).decode()
        [read] = web.get(records_path(topic.name, partition=ack.partition))["records"]
        assert (read["key_base64"], read["value"]) == (encoded, TEXT)
        web.append(topic.name, {"key": TEXT, "value_base64": encoded})
        assert values(client, topic.name, key=TEXT) == [BINARY]
        with client.consumer(topic.name, group="behind-a-gateway", follow=False) as consumer:
            assert {record.value for record in consumer} == {TEXT.encode(), BINARY}
        assert client.describe_group("behind-a-gateway").lag == 0
        client.delete_group("behind-a-gateway")
        client.delete_topic(topic.name)
        assert client.topics() == []
        with Load(client, client.create_topic(topic.name, partitions=3)) as load:
            load.wait_for_progress()
        process.terminate()
        assert process.wait(MAX_WAIT_S) == 0
        assert b"Traceback" not in process.stderr.read()
    assert dialled == {address}


@pytest.mark.thorough
def test_nothing_is_lost_doubled_or_reordered_through_kills_of_leaders_and_of_the_gateway(cluster):
    address, http = free_addresses(2)
    with contextlib.ExitStack() as stack:

        def start_gateway(seed):
            return stack.enter_context(serving_http("gateway", address, http, "--server", cluster.address_of(seed)))

        process, _ = start_gateway(1)
        threads = stack.enter_context(ThreadPoolExecutor(2))
        client = stack.enter_context(connect(address))
        topic = client.create_topic(new_name(), partitions=3)
        follower, followed = client.read(topic.name, partition=0, follow=True), []
        following = threads.submit(lambda: [followed.append(int(record.value)) for record in follower])
        consumer, consumed = client.consumer(topic.name, group="through-kills"), set()

        def consume():
            with consumer:
                for record in consumer:
                    consumed.add(int(record.value))

        consuming = threads.submit(consume)
        stack.callback(consumer.stop)
        stack.callback(follower.close)
        with Load(client, topic) as load:
            for broker_id in cluster.ids:
                wait_until_settled(client, topic.name)
                cluster.kill(broker_id)
                load.wait_for_progress()
                process.kill()
                process.wait()
                process, web = start_gateway(broker_id % 3 + 1)
                load.wait_for_progress()
                cluster.start(broker_id)
            wait_until_settled(client, topic.name)
            cluster.pause(paused := cluster.leader(topic.name))
            load.wait_for_progress()
            cluster.resume(paused)
            cluster.kill(*cluster.ids)
            cluster.start(*cluster.ids)
            load.wait_for_progress()
        end = client.positions(topic.name)[0].end
        wait_until(lambda: len(followed) >= end or following.done())
        follower.close()
        following.result()
        assert followed == list(range(0, 3 * end, 3))
        total = sum(it.end for it in client.positions(topic.name))
        wait_until(lambda: len(consumed) >= total or consuming.done())
        consumer.stop()
        consuming.result()
        assert consumed == set(range(total))
        client.delete_group("through-kills")

        with web.events(records_path(topic.name, "from=latest")) as blocks:
            cluster.kill(cluster.leader(topic.name))
            web.append(topic.name, "after", "the kill", partition=0)
            assert [next_record(blocks)["position"] for _ in range(2)] == [end, end + 1]


@pytest.mark.thorough
def test_gateway_says_why_it_has_no_broker(cluster):
    def refusal(address):
        with Client(address, timeout=0.3) as client, pytest.raises(Unavailable) as caught:
            client.status()
        return str(caught.value)

    first, second, third, absent = free_addresses(4)
    with (
        started("gateway", "--listen", first, "--server", absent),
        started("gateway", "--listen", second, "--server", cluster.address),
        started("gateway", "--listen", third, "--server", second),
    ):
        wait_until(lambda: f"the gateway cannot reach a broker at {absent}" in refusal(first))
        wait_until(lambda: f"{second} is a gateway" in refusal(third))
