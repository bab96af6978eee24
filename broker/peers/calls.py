"""Request and reply between brokers."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from quorumlog.runtime.clock import Alarm, Clock

from .cluster_view import ClusterView
from .mesh import Mesh
from .recovery_wire import RecoveryReply
from .wire import CopyReply, DigestReply, Frame, StatusReply

Q = TypeVar("Q", bound=Frame)
A = TypeVar("A", StatusReply, RecoveryReply)


class PeerCalls:
    """Pairs each query with its replies by an id. Every call ends exactly once, with a reply or at its timeout."""

    def __init__(self, mesh: Mesh, cluster_view: ClusterView, clock: Clock, first_id: int, max_wait_s: float) -> None:
        self._mesh = mesh
        self._cluster_view = cluster_view
        self._clock = clock
        self._max_wait_s = max_wait_s
        self._last_id = first_id
        self._open: dict[int, tuple[Alarm, Callable[[Any], None]]] = {}
        self._rounds: dict[int, tuple[Alarm, dict[int, Any], Callable[[dict[int, Any], bool], None]]] = {}

    def in_touch(self) -> list[int]:
        return [broker for broker in self._cluster_view.alive() if broker != self._cluster_view.me]

    def call(self, peer: int, query: Callable[[int], Frame], answered: Callable[[Any], None]) -> None:
        """`query` makes the frame from an id, which is never 0. The answer is None if the peer gives none."""
        if peer not in self.in_touch():
            answered(None)
            return
        self._last_id += 1
        alarm = self._clock.call_at(self._clock.now() + self._max_wait_s, partial(self._finish, self._last_id, None))
        self._open[self._last_id] = alarm, answered
        self._mesh.tell(peer, query(self._last_id))

    def call_all(
        self,
        query: Callable[[int], Q],
        answer_here: Callable[[Q], A],
        max_wait_s: float,
        done: Callable[[dict[int, A], bool], None],
    ) -> None:
        """Ask this broker and all in touch. `done` gets the answers by broker, and whether all came in time."""
        self._last_id += 1
        alarm = self._clock.call_at(self._clock.now() + max_wait_s, partial(self._end_round, self._last_id, False))
        self._rounds[self._last_id] = alarm, {}, done
        frame = query(self._last_id)
        self.tell_all(frame)
        self.on_round_reply(self._cluster_view.me, answer_here(frame))

    def tell_all(self, frame: Frame) -> None:
        for peer in self.in_touch():
            self._mesh.tell(peer, frame)

    def on_round_reply(self, broker: int, answer: StatusReply | RecoveryReply) -> None:
        if answer.id in self._rounds:
            _, answers, _ = self._rounds[answer.id]
            answers[broker] = answer
            if answers.keys() >= set(self._cluster_view.alive()):
                self._end_round(answer.id, True)

    def on_reply(self, _: int, reply: CopyReply | DigestReply) -> None:
        self._finish(reply.id, reply.answer)

    def _end_round(self, call_id: int, complete: bool) -> None:
        alarm, answers, done = self._rounds.pop(call_id)
        alarm.cancel()
        done(dict(sorted(answers.items())), complete)

    def _finish(self, call_id: int, answer: object) -> None:
        if call := self._open.pop(call_id, None):
            alarm, answered = call
            alarm.cancel()
            answered(answer)
