"""Addresses, topic names, ids, and the partition of a key."""

import re
from random import Random

import pytest

from quorumlog import Rejected
from quorumlog.protocol.addresses import Address
from quorumlog.protocol.ids import new_id
from quorumlog.protocol.limits import check_topic_name
from quorumlog.protocol.partitioner import murmur2, partition_for_key, partitions_of_keys


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("127.0.0.1:7460", "127.0.0.1", 7460),
        (" broker-1.example:1 ", "broker-1.example", 1),
        ("[::1]:65535", "::1", 65535),
        ("[fe80::1%eth0]:80", "fe80::1%eth0", 80),
    ],
)
def test_address_is_parsed_and_printed(text, host, port):
    assert Address.parse(text) == Address(host, port)
    assert str(Address(host, port)) == text.strip()


@pytest.mark.parametrize(
    "text", ["", "host", "host:", ":80", "host:0", "host:65536", "host:-1", "::1:80", "a b:80", "tcp://host:80"]
)
def test_bad_address_is_named_with_an_example(text):
    with pytest.raises(ValueError, match=re.escape(f"{text!r} is not an address: expected HOST:PORT")):
        Address.parse(text)


@pytest.mark.parametrize(("good", "bad"), [("a", ""), ("a" * 249, "a" * 250), ("...", ".."), (".a", ".")])
def test_topic_name_has_its_limits(good, bad):
    check_topic_name(good)
    with pytest.raises(Rejected, match="1-249 characters"):
        check_topic_name(bad)


@pytest.mark.parametrize("character", "/ \n\0é*")
def test_topic_name_takes_no_other_character(character):
    check_topic_name("Az09._-")
    with pytest.raises(Rejected, match="not a topic name"):
        check_topic_name("Az09._-" + character)


def test_ids_are_32_hexadecimal_digits_even_with_leading_zeros():
    random = Random(0)
    ids = {new_id(random) for _ in range(200)}
    assert len(ids) == 200 and any(each[0] == "0" for each in ids)
    assert all(re.fullmatch("[0-9a-f]{32}", each) for each in ids)


# What Kafka's Java client computes, as signed 32-bit numbers.
KAFKA_HASHES = {
    b"21": -973932308,
    b"abc": 479470107,
    b"foobar": -790332482,
    b"a-little-bit-long-string": -985981536,
    b"a-little-bit-longer-string": -1486304829,
    b"lkjh234lh9fiuh90y23oiuhsafujhadof229phr9h19h89h8": -58897971,
}


@pytest.mark.parametrize(("key", "signed"), KAFKA_HASHES.items())
def test_key_hashes_as_in_kafka(key, signed):
    assert murmur2(key) == signed % 2**32


def test_partition_drops_the_sign_bit_as_kafka_does():
    assert partition_for_key(b"foobar", 50) == 16  # the absolute value would give 32, and the unsigned one 14


def test_many_keys_at_once_hash_as_each_does_alone():
    random = Random(1)
    keys = [random.randbytes(length) for length in range(20) for _ in range(random.choice([1, 12]))]
    keys += [b"\xff" * length for length in range(20)]
    assert partitions_of_keys(keys, 2**31) == {partition_for_key(key, 2**31) for key in keys}
