"""`quorumlog append` and `quorumlog read` on a healthy cluster."""

import base64
import json
import signal

from quorumlog import Event

from .support import call, failure, new_name, run, started, text_of, values, wait_until


def test_lines_without_a_key_stay_on_one_partition_unchanged(cluster, client):
    topic = client.create_topic(new_name(), partitions=3).name
    lines = [b" padded\t", b"caf\xe9", *(b"%d" % n for n in range(5000))]
    done = run("append", topic, server=cluster.address, input=b"\xef\xbb\xbf" + b"\r\n\n".join(lines))
    assert (done.stdout, done.stderr) == (b"", f"appended 5002 records to {topic}\n")
    assert sorted(held.end for held in client.positions(topic)) == [0, 0, 5002]
    assert run("read", topic, server=cluster.address).stdout == text_of(lines)


def test_key_header_partition_and_blank_lines_are_stored(cluster, client):
    topic = client.create_topic(new_name(), partitions=3).name
    flags = ["--key", "k", "--header", "a=1=2", "--header", "b=", "--partition", 2, "--keep-blank"]
    run("append", topic, *flags, server=cluster.address, input=b"x\n\n")
    found = [(it.partition, it.position, it.key, it.value, it.headers) for it in client.read(topic)]
    headers = (("a", b"1=2"), ("b", b""))
    assert found == [(2, 0, b"k", b"x", headers), (2, 1, b"k", b"", headers)]


def test_json_shows_whole_records_and_encodes_what_is_not_text(cluster, client, topic):
    events = [Event("é", key="k", headers=[("v", "2")], timestamp=7), Event(b"\xff", key=b"\xfe", timestamp=8)]
    client.append_batch(topic, events)
    text, binary = map(json.loads, call("read", topic, "--json", server=cluster.address).stdout.splitlines())
    headers = [{"name": "v", "value": "2"}]
    assert text == {"partition": 0, "position": 0, "timestamp": 7, "key": "k", "value": "é", "headers": headers}
    assert [base64.b64decode(binary[name]) for name in ("key_base64", "value_base64")] == [b"\xfe", b"\xff"]


def test_read_begins_and_ends_where_it_is_told(cluster, client, topic):
    client.append_batch(topic, list("abcde"))

    def read(*flags):
        return call("read", topic, *flags, server=cluster.address).stdout

    assert read("--from", 1, "--limit", 2) == b"b\nc\n"
    assert read("--last", 2) == b"d\ne\n"
    assert read("--from", "latest") == b""
    assert "past the end" in failure("read", topic, "--from", 6, by=call, server=cluster.address)
    assert "only partition 0" in failure("read", topic, "--partition", 1, by=call, server=cluster.address)


def test_slow_pipe_reaches_a_following_reader_line_by_line(cluster, topic):
    with (
        started("read", topic, "--follow", "--server", cluster.address_of(2)) as reader,
        started("append", topic, "--server", cluster.address_of(3)) as writer,
    ):
        for line in (b"one\n", b"two\n"):
            writer.stdin.write(line)
            writer.stdin.flush()
            assert reader.stdout.readline() == line
        writer.stdin.close()
        assert writer.wait() == 0
        reader.send_signal(signal.SIGINT)
        assert reader.wait() == 130
        assert reader.stderr.read().strip() == b""


def test_read_ends_quietly_when_its_output_is_closed(cluster, client, topic):
    client.append_batch(topic, [b"x" * 1000] * 1000)  # more than a pipe holds
    with started("read", topic, "--server", cluster.address) as reader:
        reader.stdout.readline()
        reader.stdout.close()
        assert (reader.wait(), reader.stderr.read()) == (0, b"")


def test_interrupted_append_says_how_many_records_are_durable(cluster, client, topic):
    with started("append", topic, "--server", cluster.address) as writer:
        writer.stdin.write(b"one\n")
        writer.stdin.flush()
        wait_until(lambda: values(client, topic))
        writer.send_signal(signal.SIGINT)
        assert writer.wait() == 130
        assert writer.stderr.read().decode().startswith("interrupted; appended")
