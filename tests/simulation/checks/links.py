"""The simulated network changes no byte, so a broker must be able to decode all that another sends it."""

from unittest.mock import patch

from quorumlog.broker.peers.session import PeerConnection
from quorumlog.protocol.errors import ProtocolError

from .violation import Violation


def watching_links():
    """A broker would only link up again, and the run would fail much later or not at all."""
    deliver = PeerConnection._deliver

    def delivered(connection, to):
        try:
            deliver(connection, to)
        except ProtocolError as error:
            raise Violation("brokers understand each other", str(error)) from error

    return patch.object(PeerConnection, "_deliver", delivered)
