"""Questions to other brokers whose answers may be large. Each gets one answer: the peer's, or None."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...partitions.clock import Alarm, Clock
from ..directory import Directory
from .mesh import Mesh
from .wire import CopyReply, DigestReply, Frame


class PeerCalls:
    def __init__(self, mesh: Mesh, directory: Directory, clock: Clock, first_id: int, patience_s: float) -> None:
        self._mesh = mesh
        self._directory = directory
        self._clock = clock
        self._patience_s = patience_s
        self._last_id = first_id
        self._open: dict[int, tuple[Alarm, Callable[[Any], None]]] = {}
        mesh.handlers[CopyReply] = mesh.handlers[DigestReply] = lambda _, reply: self._finish(reply.id, reply.answer)

    def in_touch(self) -> list[int]:
        return [broker for broker in self._directory.alive() if broker != self._directory.me]

    def call(self, peer: int, query: Callable[[int], Frame], answered: Callable[[Any], None]) -> None:
        """`query` makes the frame from an id."""
        if peer not in self.in_touch():
            answered(None)
            return
        self._last_id += 1
        alarm = self._clock.call_at(self._clock.now() + self._patience_s, partial(self._finish, self._last_id, None))
        self._open[self._last_id] = alarm, answered
        self._mesh.tell(peer, query(self._last_id))

    def _finish(self, call_id: int, answer: object) -> None:
        if call := self._open.pop(call_id, None):
            alarm, answered = call
            alarm.cancel()
            answered(answer)
