"""The appends to one partition: numbered, pipelined and retried so that each is written at most once, in order.

The broker takes a producer's batches only in sequence, and answers a repeat with its first outcome. So a batch that may
have been written keeps its number for as long as it is tried. Once a number is given up, no later one is used: the
pipeline waits for the earlier batches to settle, and starts again from 0 in a higher epoch to shut out late copies.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from quorumlog.client.routing.exchange import PASSING, error_of, gave_up
from quorumlog.client.routing.routes import ClientRouter, Route
from quorumlog.client.routing.scheduler import Backoff
from quorumlog.net.connection import Connection
from quorumlog.protocol.batch import MAX_EPOCH, Envelope, Kind, Sifted, next_sequence, options_of
from quorumlog.protocol.columns import Columns
from quorumlog.protocol.errors import WITHHELD_VERSION, OutcomeUnknown, PositionConflict, QuorumlogError, Rejected
from quorumlog.protocol.limits import KIB, MIB, REMEMBERED_BATCHES
from quorumlog.protocol.records import Ack
from quorumlog.protocol.replies import Appended, Code, Failure, Reply
from quorumlog.protocol.requests import Append

from .batches import InFlightBatch, PartlyRejected, Submission

BATCH_BYTES = 512 * KIB  # what merging and producers fill a batch to
WINDOW_BYTES = 4 * MIB

_IDLE_S = 5 * 60  # well within the time after which a partition forgets a producer

_Outcomes = list[tuple[Submission, Ack | QuorumlogError]]


class Pipeline:
    def __init__(self, router: ClientRouter, route: Route, number: int) -> None:
        self._router = router
        self._now = router.scheduler.now
        self._route = route
        self._partition = route.partition_id(number)
        self._producer_id = router.random.getrandbits(63)
        self._epoch = 0
        self._sequence = 0
        self._epoch_spent = False
        self._last_outcome_at = self._now()
        self._waiting: OrderedDict[Submission, None] = OrderedDict()
        self._flights: list[InFlightBatch] = []  # from the oldest that is not settled
        self._connection: Connection | None = None  # of every attempt that is under way
        self._problem: str | None = None
        self._halted = False  # an attempt failed: hear the others out, pause, then send again from the oldest
        self._pausing = False
        self._backoff = Backoff()
        self._pump_due = False
        self._crowded = False  # the latest answer woke several callers

    def submit(self, submission: Submission, done: Callable[[Ack | QuorumlogError], None]) -> None:
        submission.done = done
        self._waiting[submission] = None
        if self._flights or self._crowded:
            self._pump_soon()  # others may be about to join this one
        else:
            self._pump()

    def abandon(self, submission: Submission) -> bool:
        """Nobody waits for it any more. True if it is certain never to be written."""
        flight, submission.flight, submission.done = submission.flight, None, None
        self._waiting.pop(submission, None)
        clean = flight is None or flight.clean
        if flight and clean:
            self._take_back(flight)
        self._tidy()
        self._pump_soon()
        return clean

    def expire(self, submission: Submission, reason: str | None) -> None:
        if (done := submission.done) is None:
            return
        problem = self._problem or "the broker did not answer"
        message = gave_up(self._router, reason, problem if self._router.pool.any() else self._router.pool.problem())
        unwritten = self._router.pool.error(f"not written to {self}: {message}")
        done(unwritten if self.abandon(submission) else self._unknown(message))

    def recall(self, submission: Submission) -> None:
        """Send it no more. An attempt that is under way is heard out, so that its caller learns what happened."""
        if submission.flight and submission.flight.call_id:
            submission.last_try = True
        else:
            self.expire(submission, "an earlier batch failed")

    def __str__(self) -> str:
        return f"{self._route.topic.name}/{self._partition.number}"

    def _unknown(self, why: str) -> OutcomeUnknown:
        return OutcomeUnknown(f"the batch may or may not have been written to {self}: {why}")

    def _conflict(self, flight: InFlightBatch, reply: Appended) -> PositionConflict:
        options, actual = options_of(Envelope.of(flight.batch), flight.batch), int(reply.reason)
        if options.expected_position not in (None, reply.position):
            found = f"its next position is {actual}, not {options.expected_position}"
        elif actual == WITHHELD_VERSION:
            found = (
                f"key {options.key!r:.100} is not at version {options.expected_version}, and this token may not read"
            )
        else:
            found = f"key {options.key!r:.100} is at version {actual}, not {options.expected_version}"
        return PositionConflict(f"not written to {self}: {found}; read what is new, and decide again", actual)

    # Sending

    def _pump_soon(self) -> None:
        if not self._pump_due:
            self._pump_due = True
            self._router.scheduler.soon(self._pump_as_due)

    def _pump_as_due(self) -> None:
        self._pump_due = False
        self._pump()

    def _pump(self) -> None:
        under_way = any(flight.call_id for flight in self._flights)
        if self._halted:
            if not under_way and not self._pausing:
                self._pausing = True
                self._router.scheduler.after(self._backoff.next_s(), self._resume)
            return
        if not self._waiting and (under_way or not self._flights):
            self._router.pool.forget(self._pump)
            return
        connection = self._router.connection_for(self._route, self._partition.number)
        if connection is None:
            self._router.pool.notify(self._pump)
            return
        if under_way and connection is not self._connection:
            return  # batches on two paths would overtake each other
        self._connection = connection
        now = self._now()
        if not under_way:
            self._send_again(connection, now)
        while self._waiting and self._has_room():
            self._send(self._number_next(now), connection, now)

    def _resume(self) -> None:
        self._halted = self._pausing = False
        self._pump()

    def _send_again(self, connection: Connection, now: float) -> None:
        """A flight that nobody waits for is sent only to clear the way for a later one."""
        needed = max((index + 1 for index, flight in enumerate(self._flights) if flight.wanted), default=0)
        for flight in self._flights[:needed]:
            if not flight.settled:
                self._send(flight, connection, now)

    def _has_room(self) -> bool:
        return not self._flights or (
            not self._epoch_spent
            and len(self._flights) < REMEMBERED_BATCHES
            and sum(len(flight.batch) for flight in self._flights) < WINDOW_BYTES
            and all(flight.settled or flight.wanted for flight in self._flights)
        )

    def _number_next(self, now: float) -> InFlightBatch:
        if not self._flights and (self._epoch_spent or now - self._last_outcome_at >= _IDLE_S):
            self._raise_epoch(now)
        flight = InFlightBatch(self._take_waiting(), self._producer_id, self._epoch, self._sequence, now)
        self._sequence = next_sequence(self._sequence, flight.count)
        self._flights.append(flight)
        return flight

    def _raise_epoch(self, now: float) -> None:
        if self._epoch == MAX_EPOCH:
            self._producer_id, self._epoch = self._router.random.getrandbits(63), 0
        else:
            self._epoch += 1
        self._sequence = 0
        self._epoch_spent = False
        self._last_outcome_at = now

    def _take_waiting(self) -> list[Submission]:
        first, _ = self._waiting.popitem(last=False)
        submissions, size_bytes = [first], first.size_bytes
        if self._route.merges and isinstance(first.content, Columns):
            for submission in self._waiting:
                size_bytes += submission.size_bytes
                if size_bytes > BATCH_BYTES or not isinstance(submission.content, Columns):
                    break
                submissions.append(submission)
            for submission in submissions[1:]:
                del self._waiting[submission]
        return submissions

    def _send(self, flight: InFlightBatch, connection: Connection, now: float) -> None:
        request = Append(self._partition, flight.batch, int((now - flight.first_sent_at) * 1000))
        flight.call_id = connection.call(request, partial(self._answered, flight, connection))

    # Hearing back

    def _answered(self, flight: InFlightBatch, connection: Connection, reply: Reply) -> None:
        if not flight.call_id:
            return  # it was dropped while a closing connection was failing its calls
        flight.call_id = 0
        outcomes: _Outcomes = []
        if isinstance(reply, Appended):
            outcomes = self._settle(flight, reply)
        else:
            assert isinstance(reply, Failure)
            if reply.code in PASSING:
                self._halt(flight, connection, reply)
            else:
                outcomes = self._refuse(flight, reply)
        # Callers hear only now that the pipeline is in order, because a producer answers by submitting or recalling.
        self._tidy()
        for submission, outcome in outcomes:
            submission.finish(outcome)
        for submission in flight.submissions:
            if submission.last_try:
                self.recall(submission)
        self._pump()

    def _settle(self, flight: InFlightBatch, reply: Appended) -> _Outcomes:
        flight.settled = True
        self._crowded = len(flight.submissions) > 1
        self._last_outcome_at = self._now()
        self._problem = None
        self._backoff.reset()
        number = self._partition.number
        if reply.kind == Kind.UNMERGED:
            self._route.merges = False
            self._requeue(flight.submissions)
            return []
        if reply.kind == Kind.SKIPPED and (sifted := Sifted.of(reply.reason)):
            return [(submission, self._sifted(flight, sifted)) for submission in flight.submissions]
        if reply.kind in (Kind.SKIPPED, Kind.DUPLICATE):
            return [
                (submission, Ack(number, None, 0, reply.kind == Kind.DUPLICATE)) for submission in flight.submissions
            ]
        if reply.kind == Kind.CONFLICT:
            return [(submission, self._conflict(flight, reply)) for submission in flight.submissions]
        if reply.kind != Kind.RECORDS:
            return [(submission, Rejected(reply.reason)) for submission in flight.submissions]
        acks: _Outcomes = []
        position = reply.position
        for submission in flight.submissions:
            acks.append((submission, Ack(number, position, submission.count)))
            position += submission.count
        return acks

    def _sifted(self, flight: InFlightBatch, sifted: Sifted) -> Ack | PartlyRejected:
        if sifted.reason is None:
            return Ack(self._partition.number, None, sifted.written)
        # The partition takes nothing more in this epoch, so the flights behind are unwritten whatever befell them.
        self._epoch_spent = True
        if flight is not self._flights[-1]:
            self._take_back(self._flights[self._flights.index(flight) + 1])
        return PartlyRejected(sifted)

    def _halt(self, flight: InFlightBatch, connection: Connection, failure: Failure) -> None:
        self._halted = True
        flight.interrupted |= failure.code is Code.INTERRUPTED
        if failure.code is not Code.SEQUENCE_GAP:
            self._problem = failure.message
            self._router.doubt(self._route, self._partition.number, connection)
        elif flight is self._flights[0]:
            # Nothing of ours is missing, so the partition has lost track of us.
            self._problem = failure.message
            if flight.clean:
                self._take_back(flight)

    def _refuse(self, flight: InFlightBatch, failure: Failure) -> _Outcomes:
        """A final failure, which speaks for this attempt alone and has used no sequence."""
        if failure.code is Code.TOPIC_NOT_FOUND:
            self._route.gone = True
        if not flight.clean:
            flight.settled = self._epoch_spent = True
            return [(submission, self._unknown(failure.message)) for submission in flight.submissions]
        if failure.code is Code.FORGOTTEN:  # the partition cannot tell whether it is a repeat, but we can
            self._halted = True
            self._take_back(flight)
            return []
        submissions, flight.submissions = flight.submissions, []
        self._take_back(flight)
        return [(submission, error_of(failure)) for submission in submissions]

    # Giving numbers up

    def _take_back(self, clean: InFlightBatch) -> None:
        """Give up a clean flight's number. No flight behind that gap can ever be written, so they all wait again."""
        index = self._flights.index(clean)
        flights, self._flights = self._flights[index:], self._flights[:index]
        self._drop(flights)
        self._requeue([submission for flight in flights for submission in flight.submissions])

    def _drop(self, flights: list[InFlightBatch]) -> None:
        self._epoch_spent = True
        for flight in flights:
            if flight.call_id and self._connection:
                self._connection.cancel(flight.call_id)
            flight.call_id = 0

    def _requeue(self, submissions: list[Submission]) -> None:
        for submission in reversed(submissions):
            submission.flight = None
            if submission.done:
                self._waiting[submission] = None
                self._waiting.move_to_end(submission, last=False)
        for submission in submissions:
            if submission.last_try:
                self.recall(submission)

    def _tidy(self) -> None:
        while self._flights and self._flights[0].settled:
            del self._flights[0]
        if self._flights and not any(flight.wanted for flight in self._flights):
            flights, self._flights = self._flights, []
            self._drop(flights)
