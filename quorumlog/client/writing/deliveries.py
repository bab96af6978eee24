"""Tracks whether the records given to a client's producers were delivered. Commits, closing and exit wait on this."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from quorumlog.client.routing.scheduler import Callback, OnDone, Scheduler, Waiters

from .outbox import Outbox

logger = logging.getLogger("quorumlog.client")


class Delivery:
    """One producer's outbox, until it is closed or has failed. `error` is set if that left records unconfirmed."""

    def __init__(self, owner: "Deliveries", outbox: Outbox, topic: str) -> None:
        self.outbox = outbox
        self.over = False
        self.error: Exception | None = None
        self.reported = False  # the program has been given the error, so exit need not report it
        self._owner = owner
        self._topic = topic
        self._closing = False
        self._abandoned = False
        self._waiters = Waiters()

    def close(self, max_wait_s: float = math.inf) -> None:
        """Take no more records and deliver the rest, whether or not anybody waits for that."""
        if self.over:
            return
        if not self._closing:
            self._closing = True
            self.outbox.finish(lambda _: self.outbox.close())
        if max_wait_s < math.inf:
            self._owner.scheduler.after(max_wait_s, partial(self._give_up, max_wait_s))

    def closed(self, max_wait_s: float, done: OnDone[None]) -> Callback:
        self.close(max_wait_s)
        return self._waiters.add(lambda: self.over, partial(done, None))

    def abandon(self) -> None:
        """The program has dropped the producer without closing it."""
        self._abandoned = True
        if self.reported:
            self._owner.forget(self)
        elif self.error:
            logger.error("%s", self.loss())
        self.close()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Wraps a call that may raise the outbox's error, and notes that the program has then seen it."""
        try:
            yield
        except Exception:
            self.reported = self.error is not None
            raise

    def collect(self, *, interrupted: bool) -> Exception | None:
        """The error to raise from closing, for the first caller only. After Ctrl-C or cancellation it is logged."""
        if self.error is None or (interrupted and self._owner.exiting) or not self._owner.forget(self):
            return None
        if interrupted and not self.reported:
            logger.error("%s", self.loss())
        return None if interrupted else self.error

    def loss(self) -> str:
        return f"{self._count()}: {self.error or 'the producer was not flushed'}"

    def end(self, error: Exception | None) -> None:
        if self.over:
            return
        if error and self.outbox.unconfirmed:
            self.error = error
            error.add_note(self._count())
            if self._abandoned:
                logger.error("%s", self.loss())
            self._owner.on_loss(self)
        else:
            self._owner.forget(self)
        self.over = True
        self.outbox.close()
        self._waiters.wake()

    def _give_up(self, max_wait_s: float) -> None:
        self.end(RuntimeError(f"the producer was closed after waiting {max_wait_s:g} s for the cluster"))

    def _count(self) -> str:
        count = self.outbox.unconfirmed
        return f"{count} {'record' if count == 1 else 'records'} sent to topic {self._topic} may be lost"


class Deliveries:
    """A client's open producers, and the failed ones whose error has yet to be collected."""

    def __init__(self, scheduler: Scheduler, on_loss: Callable[[Delivery], None]) -> None:
        self.scheduler = scheduler
        self.on_loss = on_loss
        self.exiting = False  # the program is ending, so a loss is for its exit status to report
        self._all: dict[Delivery, bool] = {}

    def add(self, outbox: Outbox, topic: str) -> Delivery:
        delivery = Delivery(self, outbox, topic)
        self._all[delivery] = True
        outbox.ended(delivery.end)
        return delivery

    def forget(self, delivery: Delivery) -> bool:
        """True for the first to ask, on any thread."""
        return self._all.pop(delivery, False)

    def all(self) -> list[Delivery]:
        return list(self._all)

    def unreported(self) -> list[Delivery]:
        return [it for it in self.all() if it.outbox.unconfirmed and not it.reported]

    def when_durable(self, callback: Callback) -> None:
        """Call back once every record given so far is acknowledged, and never if one is not."""
        waiting = dict.fromkeys(it for it in self.all() if not it.over)

        def flushed(delivery: Delivery, error: Exception | None) -> None:
            if error is None or not delivery.outbox.unconfirmed:
                del waiting[delivery]
                if not waiting:
                    callback()

        if not waiting:
            callback()
        for delivery in list(waiting):
            delivery.outbox.flush(partial(flushed, delivery))


def collect(deliveries: list[Delivery], *, interrupted: bool) -> None:
    """Raise the first error, with a note of each other."""
    errors = [(it, error) for it in deliveries if (error := it.collect(interrupted=interrupted))]
    if errors:
        (_, first), *others = errors
        for delivery, _ in others:
            first.add_note(delivery.loss())
        raise first
