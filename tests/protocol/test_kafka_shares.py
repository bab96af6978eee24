import pytest

from quorumlog.protocol.kafka_shares import assigned_partitions

SHARE = bytes.fromhex("0003 00000002  0001 61 00000002 00000000 00000007  0002 c3a9 00000001 00000001  ffffffff")


def test_share_names_its_partitions():
    assert list(assigned_partitions(SHARE)) == [("a", 0), ("a", 7), ("é", 1)]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        pytest.param(b"", [], id="none yet"),
        pytest.param(SHARE[:-5], [("a", 0), ("a", 7)], id="cut short"),
        pytest.param(bytes.fromhex("0000 ffffffff 0001 61 ffffffff"), [], id="absurd counts"),
        pytest.param(bytes.fromhex("0000 00000001 0001 ff 00000001 00000000"), [], id="not UTF-8"),
    ],
)
def test_other_bytes_are_no_error(data, expected):
    assert list(assigned_partitions(data)) == expected
