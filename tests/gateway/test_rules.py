"""The table of rights."""

from typing import get_args

from quorumlog.gateway.routing.rules import RULES
from quorumlog.protocol.requests import Cancel, Request


def test_every_request_has_a_rule():
    assert set(RULES) == set(get_args(Request)) - {Cancel}  # which ends at the listener
