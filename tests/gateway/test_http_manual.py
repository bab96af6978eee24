"""The HTTP API is what its manual says: a route or a code that a release has shown can never be taken back."""

import re
from pathlib import Path

from quorumlog.gateway.http.app import OPERATIONS
from quorumlog.gateway.http.errors import ErrorCode

MANUAL = (Path(__file__).parents[2] / "docs" / "http.md").read_text()


def test_routes_are_those_of_the_manual():
    assert {(it.method, it.path) for it in OPERATIONS} == set(re.findall(r"^\| `([A-Z]+) (/v1/\S+)`", MANUAL, re.M))


def test_error_codes_and_their_statuses_are_those_of_the_manual():
    rows = re.findall(r"^\| (\d{3}) \|([^|]+)\|", MANUAL, re.M)
    listed = {code: int(status) for status, codes in rows for code in re.findall(r"`(\w+)`", codes)}
    assert {code.value: code.status for code in ErrorCode} == listed
