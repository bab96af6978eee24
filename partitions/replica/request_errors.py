"""Keeps an unexpected exception in the handling of one request from reaching any other, or its replica or broker."""

import logging
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from quorumlog.protocol.replies import Code, Failure, Respond

_occurrences: Counter[tuple[type, str, int | None]] = Counter()  # by the kind of exception, and where it was raised

logger = logging.getLogger(__name__)


@contextmanager
def confined(respond: Respond = lambda _: None) -> Iterator[None]:
    """An exception from the block is logged, and becomes the request's answer."""
    try:
        yield
    except Exception as error:
        respond(failure_of(error))


def failure_of(error: Exception) -> Failure:
    """How far the request got is not known. The error's own text may hold what the caller has no right to see."""
    report(error)
    return Failure(Code.INTERRUPTED, f"the request met an unexpected {type(error).__name__}: see the server's log")


def report(error: Exception) -> None:
    """Clients retry, so the same error is logged only the 1st, 2nd, 4th, 8th... time."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    _occurrences[origin := (type(error), frame.f_code.co_filename, line)] += 1
    if _occurrences[origin].bit_count() == 1:
        logger.error(
            "a request has failed (%d so far in this way): report it as a bug", _occurrences[origin], exc_info=error
        )
