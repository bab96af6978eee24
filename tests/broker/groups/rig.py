"""The real coordinator and state machine, over a log that is a list."""

from types import SimpleNamespace
from unittest.mock import patch

from quorumlog.broker.groups import coordinator
from quorumlog.broker.groups.state import GroupsMachine
from quorumlog.partitions.replica.state_machine import encode_versioned
from quorumlog.protocol.replies import Code, Failure
from quorumlog.runtime.clock import Clock

COMMIT_S = 0.002


class Store:
    """Stands in for the system partition. Commands commit in order after a moment, unless it is `stalled`."""

    label = "the coordinator of groups"

    def __init__(self, clock):
        self.watchers = []
        self.supervisor = SimpleNamespace(running=None)
        self.stalled = False
        self._clock = clock
        self._machine = GroupsMachine()
        self._pending = []

    @property
    def state(self):
        return self._machine.state

    def set_priorities(self, brokers):
        pass

    def submit(self, command, respond):
        self._pending.append((encode_versioned(command), respond))
        self._clock.call_at(self._clock.now() + COMMIT_S, lambda: self.stalled or self.commit())

    def take_report(self, command):
        self.submit(command, lambda _: None)

    def when_current(self, then, respond):
        then()

    def commit(self):
        self.stalled = False
        while self._pending:
            command, respond = self._pending.pop(0)
            respond(self._machine.execute(command))

    def interrupt(self, *, committed):
        """Fail what is under way, which may have committed all the same."""
        pending, self._pending, self.stalled = self._pending, [], False
        for command, respond in pending:
            if committed:
                self._machine.execute(command)
            respond(Failure(Code.INTERRUPTED, "the leader was lost"))

    def depose(self):
        self.interrupt(committed=False)
        self._lead(False)

    def elect(self):
        """A new leader, which knows only what a snapshot holds."""
        self.depose()
        self._machine = GroupsMachine(self._machine.snapshot())
        self._lead(True)

    def _lead(self, established):
        self.supervisor.running = SimpleNamespace(established=established, status=lambda: SimpleNamespace(term=1))
        for watcher in self.watchers:
            watcher()


class Rig:
    """Keep `clock.run` going in a task."""

    def __init__(self):
        self.clock = Clock()
        self.store = Store(self.clock)
        self._catalog = SimpleNamespace(watchers=[], state=SimpleNamespace(deleted={}), leader_order=tuple)
        host = SimpleNamespace(clock=self.clock, features=())
        with patch.object(coordinator, "SystemPartition", lambda *_: self.store):
            self.handle = coordinator.Coordinator(host, None, None, self._catalog).handle
        self.store.elect()

    def delete_topic(self, topic_id):
        self._catalog.state.deleted[topic_id] = None
        for watcher in self._catalog.watchers:
            watcher()
