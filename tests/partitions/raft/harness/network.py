"""Messages in transit, and the rules that drop or hold them. Delivery takes no time."""

from collections import deque
from typing import Any, NamedTuple


class Envelope(NamedTuple):
    sender: Any
    to: Any
    message: Any


def matcher(kind=object, *, sender=None, to=None, where=lambda envelope: True):
    return lambda e: isinstance(e.message, kind) and sender in (None, e.sender) and to in (None, e.to) and where(e)


class Rule:
    """Catches the messages that match, until it is lifted. It can be used in a `with`."""

    def __init__(self, network, matches):
        self.matches = matches
        self.caught = []
        self._network = network
        network.rules.append(self)

    def lift(self):
        """What was caught is lost."""
        self._network.rules.remove(self)

    def release(self):
        """What was caught goes on its way."""
        self.lift()
        self._network.in_transit.extend(self.caught)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.lift()


class Network:
    def __init__(self):
        self.in_transit = deque()
        self.history = []
        self.rules = []
        self.cuts = set()

    def send(self, envelope):
        self.history.append(envelope)
        if self.connects(envelope.sender, envelope.to):
            self.in_transit.append(envelope)

    def connects(self, one, other):
        return frozenset((one, other)) not in self.cuts and one.up and other.up

    def deliver_next(self):
        envelope = self.in_transit.popleft()
        if rule := next((rule for rule in self.rules if rule.matches(envelope)), None):
            rule.caught.append(envelope)
        elif self.connects(envelope.sender, envelope.to):
            envelope.to.receive(envelope.sender, envelope.message)
