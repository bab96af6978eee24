import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer import BadParameter

from quorumlog.cli.units import format_bytes, format_ms, parse_bytes, parse_retention_bytes, parse_retention_ms


@pytest.mark.parametrize(
    ("text", "ms"), [("7d", 604_800_000), ("1.5h", 5_400_000), ("10 m", 600_000), ("2s", 2000), ("5ms", 5), ("off", 0)]
)
def test_retention_time_is_read_with_its_unit(text, ms):
    assert parse_retention_ms(text) == ms


@pytest.mark.parametrize(
    ("text", "size"), [("4096", 4096), ("64MiB", 64 << 20), ("64 mib", 64 << 20), ("1.5GB", 1_500_000_000), ("OFF", 0)]
)
def test_retention_size_is_read_with_its_unit(text, size):
    assert parse_retention_bytes(text) == size


@pytest.mark.parametrize("text", ["7", "6M", "0d", "0.1ms", "-1d", "1,5h", "d", "", "9" * 19 + "d"])
def test_time_that_could_be_misread_is_refused(text):
    with pytest.raises(BadParameter, match="such as 7d"):
        parse_retention_ms(text)


@pytest.mark.parametrize("text", ["10G", "0", "1,000", "off", "9" * 19 + "GiB"])
def test_size_that_could_be_misread_is_refused(text):
    with pytest.raises(BadParameter, match="such as 4096"):
        parse_bytes(text)


@given(st.integers(1, 2**20), st.sampled_from([1, 1000, 1024, 60_000, 2**30, 86_400_000]))
def test_what_is_shown_can_be_typed_back_in(count, unit):
    assert parse_bytes(format_bytes(count * unit)) == count * unit
    assert parse_retention_ms(format_ms(count * unit)) == count * unit
