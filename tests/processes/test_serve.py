"""Starting `quorumlog serve` as the manual says."""

import contextlib
import signal
from importlib.resources import files

import pytest

from quorumlog.tools.local_cluster import ProcessCluster, free_ports

from .support import connect, partitions_of, started, values, wait_until, wait_until_settled


def copy_examples(directory):
    """The example files on ports that are free, and the addresses that they then have."""
    addresses = [f"127.0.0.1:{port}" for port in free_ports(3)]
    for example in (files("quorumlog.config") / "examples").iterdir():
        text = example.read_text()
        for port, address in enumerate(addresses, start=7460):
            text = text.replace(f"127.0.0.1:{port}", address)
        (directory / example.name).write_text(text)
    return addresses


def test_example_for_one_broker_keeps_its_records_across_clean_stops(tmp_path):
    address, *_ = copy_examples(tmp_path)
    for position, ending in enumerate([signal.SIGINT, signal.SIGTERM]):
        with started("serve", "--config", "single.toml", cwd=tmp_path) as broker, connect(address) as client:
            assert client.create_topic("orders", exist_ok=True).replicas == 1
            client.append("orders", "x")
            assert values(client, "orders") == [b"x"] * (position + 1)
            broker.send_signal(ending)
            output, log = broker.communicate()
        assert (broker.returncode, output) == (0, b"")
        assert address.encode() in log
        assert b"Traceback" not in log
    assert (tmp_path / "quorumlog-data").is_dir()


@pytest.mark.thorough
def test_examples_for_three_brokers_make_one_cluster(tmp_path):
    addresses = copy_examples(tmp_path)
    with contextlib.ExitStack() as stack:
        for broker_id in (1, 2, 3):
            stack.enter_context(started("serve", "--config", f"broker-{broker_id}.toml", cwd=tmp_path))
        client = stack.enter_context(connect(addresses[0]))
        client.create_topic("orders")
        assert sorted(wait_until_settled(client, "orders")[0].in_sync) == [1, 2, 3]
        assert [broker.address for broker in client.status().brokers] == addresses


@pytest.mark.thorough
def test_live_broker_with_the_highest_priority_leads():
    priorities = {1: 0, 2: 9, 3: 5}
    with (
        ProcessCluster(3, settings=lambda n: {"priority": priorities[n]}) as cluster,
        connect(cluster.address) as client,
    ):

        def leaders():
            return {it.leader for it in partitions_of(client, "orders")}

        client.create_topic("orders", partitions=4)
        wait_until(lambda: leaders() == {2})
        cluster.kill(2)
        wait_until(lambda: leaders() == {3})
        cluster.start(2)
        wait_until(lambda: leaders() == {2})
