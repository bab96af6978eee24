"""The event loop's half of a read: it fetches each partition's batches ahead of the reader, within a budget."""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

import anyio
from msgspec import Struct

from ...protocol.batch import Envelope
from ...protocol.cluster import PositionRange
from ...protocol.errors import QuorumlogError, Unavailable
from ...protocol.limits import KIB, MIB
from ...protocol.replies import Fetched, Reply, Span
from ...protocol.requests import Fetch, Positions
from .exchange import Exchange
from .routes import Route, Router
from .scheduler import Backoff, Callback, Done, Waiters, nothing
from .selection import Selection, out_of_range

PREFETCH_BYTES = 8 * MIB
FETCH_BYTES = 1 * MIB
MAX_FETCHES = 4  # not counting standing ones, whose replies are small

_PUSH_BYTES = 64 * KIB

Opened = tuple[Route, dict[int, Span]]


class Piece(Struct, gc=False):
    """A batch, of which the records from `start` up to `end` are wanted."""

    partition: int
    batch: bytes
    start: int
    end: int


class _Cursor:
    def __init__(self, number: int, held: Span, position: int, floating: bool) -> None:
        self.number = number
        self.position = position
        self.floating = floating
        self.end = held.end  # as far as we know
        self.cancel: Callback = nothing
        self.backoff = Backoff()


class Prefetch:
    """The reader, on any thread, takes from the left of `pieces` and reports it with `release`.

    A read of the newest records across partitions has a backlog to sort before it follows. None marks its end.
    """

    def __init__(self, router: Router, selection: Selection, open_read: Callable[[], Awaitable[Opened]]) -> None:
        self.selection = selection
        self.pieces: deque[Piece | None] = deque()
        self.sorts_backlog = False
        self.over = False  # no more pieces will come
        self.error: Exception | None = None
        self._router = router
        self._route: Route | None = None
        self._cursors: list[_Cursor] = []
        self._ready: deque[_Cursor] = deque()
        self._unfinished = 0
        self._following = False
        self._fetches = 0
        self._held_bytes = 0
        self._wanted = math.inf if selection.limit is None else selection.limit
        self._waiters = Waiters()
        self._opening = anyio.CancelScope()
        self._watch = router.scheduler.watch(math.inf, lambda reason: self.stop(Unavailable(reason)))
        router.scheduler.tasks.start_soon(self._open, open_read)

    def opened(self, done: Done[None]) -> Callback:
        """Done once the read's first positions are fixed, or it has failed."""
        return self._waiters.add(lambda: self.over or self._route is not None, partial(done, None))

    def available(self, done: Done[None]) -> Callback:
        return self._waiters.add(lambda: self.over or bool(self.pieces), partial(done, None))

    def release(self, size_bytes: int) -> None:
        self._held_bytes -= size_bytes
        self._pump()

    def check_opened(self) -> None:
        if self._route is None and self.error:
            raise self.error

    def stop(self, error: Exception | None = None) -> None:
        if self.over:
            return
        self.error = error
        self.over = True
        self._router.scheduler.cancel(self._watch)
        self._opening.cancel()
        for cursor in self._cursors:
            cursor.cancel()
        self._waiters.wake()

    async def _open(self, open_read: Callable[[], Awaitable[Opened]]) -> None:
        with self._opening:
            try:
                route, spans = await open_read()
                self._cursors = [_Cursor(*pair, *self.selection.first_position(*pair)) for pair in spans.items()]
            except (QuorumlogError, RuntimeError) as error:  # the second if the client has closed
                self.stop(error)
                return
            self._route = route
            self.sorts_backlog = self.selection.last is not None and len(spans) > 1
            if self.sorts_backlog:
                self._wanted = math.inf
            self._begin(following=self.selection.follow and not self.sorts_backlog)
            self._pump()
            self._waiters.wake()

    def _begin(self, *, following: bool) -> None:
        self._following = following
        self._unfinished = len(self._cursors)
        self._ready.extend(self._cursors)

    def _pump(self) -> None:
        while self._ready and not self.over and self._held_bytes < PREFETCH_BYTES and self._fetches < MAX_FETCHES:
            cursor = self._ready.popleft()
            if cursor.position < cursor.end:
                self._fetch(cursor)
            elif self._following:
                self._stand(cursor)
            else:
                self._finish_one()

    def _finish_one(self) -> None:
        self._unfinished -= 1
        if self._unfinished:
            return
        if self.sorts_backlog:
            self.pieces.append(None)
            self._waiters.wake()
        if self.selection.follow:
            self._begin(following=True)
        else:
            self.stop()

    def _ask(self, cursor: _Cursor, request: Fetch | Positions, deadline: float, done: Done[Reply]) -> None:
        cursor.cancel = Exchange(self._router, request, deadline, done, self._route).cancel

    def _request(self, cursor: _Cursor, max_bytes: int, *, wait: bool) -> Fetch:
        assert self._route
        partition = self._route.partition_id(cursor.number)
        return Fetch(partition, cursor.position, max_bytes, wait, self.selection.consistency, self.selection.key)

    def _fetch(self, cursor: _Cursor) -> None:
        self._fetches += 1
        request = self._request(cursor, FETCH_BYTES, wait=False)
        self._ask(cursor, request, self._router.scheduler.new_deadline(), partial(self._answered, cursor, request))

    def _stand(self, cursor: _Cursor) -> None:
        request = self._request(cursor, min(_PUSH_BYTES, PREFETCH_BYTES // len(self._cursors)), wait=True)
        self._ask(cursor, request, math.inf, partial(self._answered, cursor, request))

    def _answered(self, cursor: _Cursor, request: Fetch, outcome: Reply | Exception) -> None:
        self._fetches -= not request.wait
        if isinstance(outcome, Exception):
            self.stop(outcome)
        elif isinstance(outcome, Fetched):
            self._advance(cursor, outcome)
        else:
            scheduler = self._router.scheduler
            probe = partial(self._probe, cursor, Positions(request.partition, request.consistency))
            cursor.cancel = partial(scheduler.cancel, scheduler.after(cursor.backoff.next_s(), probe))
        self._pump()
        self._waiters.wake()

    def _advance(self, cursor: _Cursor, fetched: Fetched) -> None:
        cursor.backoff.reset()
        if self._following:
            cursor.end = max(cursor.end, fetched.end)
        if not fetched.batches and cursor.position < fetched.start:
            if not cursor.floating:
                held = PositionRange(cursor.number, fetched.start, fetched.end)
                self.stop(out_of_range(self.selection.topic, cursor.position, held))
                return
            cursor.position = fetched.start
        for batch in fetched.batches:
            envelope = Envelope.of(batch)
            start = max(envelope.first_position, cursor.position)  # a key's batches have gaps between them
            end = envelope.end_position if self._following else min(envelope.end_position, cursor.end)
            if end > start:
                self.pieces.append(Piece(cursor.number, batch, start, end))
                self._held_bytes += len(batch)
                self._wanted -= end - start
                cursor.position, cursor.floating = end, False
        cursor.position = max(cursor.position, fetched.searched_to)
        self._ready.append(cursor)
        if self._wanted <= 0:
            self.stop()

    def _probe(self, cursor: _Cursor, request: Positions) -> None:
        """A standing fetch has failed. Silence is no fault in one, so a request with a deadline must end the outage."""

        def answered(outcome: Reply | Exception) -> None:
            if isinstance(outcome, Exception):
                self.stop(outcome)
            else:
                self._ready.append(cursor)
                self._pump()

        self._ask(cursor, request, self._router.scheduler.new_deadline(), answered)
