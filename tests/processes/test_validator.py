"""Brokers that run a user's validator."""

import anyio
import pytest

from quorumlog import Ack, AsyncClient, Rejected
from quorumlog.tools.local_cluster import free_ports

from .support import MAX_WAIT_S, failure, run, validated_cluster, values


@pytest.fixture(scope="module")
def shared_cluster():
    with validated_cluster(3) as cluster:
        yield cluster


def test_only_accepted_batches_take_positions(client, topic):
    assert client.append(topic, "ok 1") == Ack(0, 0, 1)
    assert client.append_batch(topic, ["ok 2", "skip"]) == Ack(0, None, 0)
    with pytest.raises(Rejected, match=f"{topic} takes no error 3"):
        client.append_batch(topic, ["ok 3", "error 3"])
    with pytest.raises(Rejected, match="the check itself is broken"):
        client.append(topic, "raise")
    with pytest.raises(Rejected, match="ValidationResult"):
        client.append(topic, "forget")
    assert client.append(topic, "ok 4") == Ack(0, 1, 1)
    assert values(client, topic) == [b"ok 1", b"ok 4"]


def test_reason_reaches_a_client_with_its_control_characters_as_text(client, topic):
    with pytest.raises(Rejected, match=r"takes no error \\x1b\[2J"):
        client.append(topic, "error \x1b[2J")


def test_concurrent_calls_never_share_a_verdict(cluster, client, topic):
    sent = [f"{word} {number}" for number in range(50) for word in ("ok", "skip", "ok ok", "error")]
    outcomes = {}

    async def append(log, value):
        try:
            outcomes[value] = await log.append(topic, value)
        except Rejected as error:
            outcomes[value] = str(error)

    async def main():
        async with AsyncClient(cluster.address, timeout=MAX_WAIT_S) as log, anyio.create_task_group() as tasks:
            for value in sent:
                tasks.start_soon(append, log, value)

    anyio.run(main)
    positions = {record.value.decode(): record.position for record in client.read(topic)}
    assert sorted(positions.values()) == list(range(100))
    for value in sent:
        if value.startswith("error"):
            assert outcomes[value].endswith(f"takes no {value}")
        else:
            assert outcomes[value] == (Ack(0, None, 0) if value.startswith("skip") else Ack(0, positions[value], 1))


def test_append_reports_what_the_validator_did(cluster, topic):
    told = run("append", topic, server=cluster.address, input=b"ok\n" * 500 + b"skip\n" + b"ok\n" * 500).stderr
    assert "appended 1000 records" in told and "the validator skipped 1" in told
    assert "takes no error 1" in failure("append", topic, server=cluster.address, input=b"error 1\n")


@pytest.mark.parametrize("name", ["absent:check", "validators:absent", "validators:__doc__"])
def test_validator_that_cannot_be_loaded_stops_the_start(shared_cluster, tmp_path, name):
    assert name in failure(
        "serve", "--validator", name, "--listen", f"127.0.0.1:{free_ports(1)[0]}", "--data", tmp_path
    )
