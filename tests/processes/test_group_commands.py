"""`quorumlog read --group` and `quorumlog group`."""

import json
import signal

from quorumlog import Event

from .support import call, failure, new_name, run, run_json, saved_positions, started, wait_until


def test_read_goes_on_after_just_what_it_printed(cluster, client):
    topic, group = client.create_topic(new_name(), partitions=2).name, new_name()
    for partition in range(2):
        client.append_batch(topic, [f"{partition} {n}" for n in range(3)], partition=partition)
    first = run("read", topic, "--group", group, "--limit", 4, server=cluster.address).stdout.decode().splitlines()
    assert (len(first), client.describe_group(group).lag) == (4, 2)
    rest = run("read", topic, "--group", group, "--json", server=cluster.address).stdout.splitlines()
    printed = first + [json.loads(line)["value"] for line in rest]
    assert sorted(printed) == [f"{partition} {n}" for partition in range(2) for n in range(3)]
    assert saved_positions(client, group) == [3, 3]


def test_following_read_is_a_member_until_it_is_terminated(cluster, client, topic):
    group = new_name()
    with started("read", topic, "--group", group, "--follow", "--server", cluster.address) as reader:
        client.append(topic, "one")
        assert reader.stdout.readline() == b"one\n"
        wait_until(lambda: saved_positions(client, group) == [1])
        described = run_json("group", "describe", group, by=call, server=cluster.address)
        [member] = described["members"]
        assert f"-{reader.pid}-" in member
        place = {"topic": topic, "partition": 0, "position": 1, "start": 0, "end": 1, "lag": 0, "member": member}
        whole = {"name": group, "state": "stable", "members": [member], "lag": 0, "missed": 0}
        assert described == whole | {"partitions": [place | {"missed": 0}]}
        for command in (["delete", group], ["reset", group, "--topic", topic, "--to", 0]):
            assert f"group {group} has members: stop its" in failure("group", *command, by=call, server=cluster.address)
        reader.send_signal(signal.SIGTERM)
        assert (reader.wait(), reader.stderr.read().strip()) == (130, b"")
    assert (client.describe_group(group).members, saved_positions(client, group)) == ([], [1])


def test_group_is_made_by_a_reset_listed_described_and_deleted(cluster, client):
    topic, group = client.create_topic(new_name(), partitions=2).name, "équipe 7"
    for partition in range(2):
        client.append_batch(topic, [Event("x", timestamp=n * 1000) for n in range(4)], partition=partition)

    def reset(*flags):
        assert call("group", "reset", group, "--topic", topic, "--to", *flags, server=cluster.address).stdout == b""
        return saved_positions(client, group)

    def rows(*command):
        return [line.split() for line in call("group", *command, server=cluster.address).stdout.decode().splitlines()]

    assert reset(3, "--partition", 1) == [None, 3]
    summary, _, _, *partitions = rows("describe", group)
    assert " ".join(summary) == f"group {group} is empty, with 0 members and a lag of 5"
    assert partitions == [[topic, *"0-044-"], [topic, *"13041-"]]
    assert reset("latest") == [4, 4]
    assert reset("1970-01-01T00:00:02Z") == [2, 2]
    assert {"name": group, "state": "empty"} in run_json("group", "list", by=call, server=cluster.address)
    assert [*group.split(), "empty"] in rows("list")
    assert call("group", "delete", group, server=cluster.address).stderr == f"deleted group {group}\n"
    assert group not in [it.name for it in client.groups()]


def test_wrong_group_command_names_the_cause_and_makes_no_group(cluster, client):
    topic, before = client.create_topic(new_name(), partitions=2).name, client.groups()
    for command, expected in [
        (["group", "describe", "absent"], "there is no group absent: `quorumlog group list`"),
        (["group", "delete", "absent"], "there is no group absent"),
        (["group", "reset", "g", "--topic", topic, "--to", 0], "name the partition"),
        (["group", "reset", "g", "--topic", topic, "--to", 1, "--partition", 0], "past the end"),
        (["read", "absent", "--group", "g"], "there is no topic absent"),
        (["read", topic, "--group", "g" * 256], "255"),
    ]:
        assert expected in failure(*command, by=call, server=cluster.address)
    assert {it.name for it in client.groups()} == {it.name for it in before}
