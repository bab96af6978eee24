"""What happened in a run: a digest that shows whether two runs were the same, and how often each rare path ran."""

import hashlib
import logging
from collections import Counter, defaultdict
from contextlib import contextmanager
from unittest.mock import patch

import msgspec


class Trace:
    """With `verbose`, notes and the brokers' own log lines are printed as they happen."""

    def __init__(self, timeline, verbose):
        self.counts = Counter()
        self.listeners = defaultdict(list)  # by name: called with the details of each count
        self._timeline = timeline
        self._verbose = verbose
        self._notes = []

    def note(self, *what):
        """Give it plain values and Structs, which are the same in every process."""
        self._notes.append((self._timeline.now_s, what))
        self.show(*what)

    def count(self, name, *details):
        self.counts[name] += 1
        self.note(name, *details)
        self.signal(name, *details)

    def signal(self, name, *details):
        """For a moment that faults may wait for, and that is too common to note."""
        for listener in self.listeners[name]:
            listener(*details)

    def digest(self, network):
        """Of every note, and of every byte on the network with the time at which it was sent."""
        return hashlib.sha256(msgspec.msgpack.encode([self._notes, [end.sent for end in network.streams]])).hexdigest()

    @contextmanager
    def taking_logs(self):
        logger, handler = logging.getLogger("quorumlog"), logging.Handler()
        handler.emit = lambda record: self.show("   log:", record.getMessage())
        level = logger.level
        logger.setLevel(logging.INFO if self._verbose else logging.CRITICAL)
        try:
            with patch.multiple(logger, handlers=[handler], propagate=False):
                yield
        finally:
            logger.setLevel(level)

    def show(self, *what):
        if self._verbose:
            print(f"{self._timeline.now_s:9.4f}", *what)
