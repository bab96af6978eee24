"""Appends of every kind. Whatever the client is told of one must be so."""

from collections import defaultdict
from functools import partial

import trio

from quorumlog import OutcomeUnknown, RecordRejected, Rejected, Unavailable, ValidationResult
from tests.simulation.checks.violation import Violation

_SKIP, _FAIL, _RAISE = b"skip", b"fail", b"boom"


def validator(batch):
    marks = {record.value[:4] for record in batch.records()}
    if _RAISE in marks:
        raise RuntimeError("the validator has a bug")
    if _FAIL in marks:
        return ValidationResult.error("marked to fail")
    return ValidationResult.SKIP if _SKIP in marks else ValidationResult.OK


async def append(world, log):
    await checked_append(world, log, *world.some_partition())


async def append_at_once(world, log):
    """The client merges and pipelines these."""
    topic, number = world.some_partition()
    async with trio.open_nursery() as tasks:
        for _ in range(world.random.randint(2, 5)):
            tasks.start_soon(checked_append, world, log, topic, number)
            if world.chance(0.5):
                await world.sleep(0, 0.02)


async def append_and_cancel(world, log):
    with trio.move_on_after(world.timeouts_s(0, world.random.choice([0.02, 0.2, 2]))) as scope:
        await append(world, log)
    if scope.cancelled_caught:
        world.cluster.trace.count("append cancelled")


async def checked_append(world, log, topic, number):
    """Returns the ledger that the records went to, if they were acknowledged."""
    history, trace = world.history, world.cluster.trace
    mark = _some_mark(world)
    values = [world.new_value(mark) for _ in range(world.random.choice([1, 1, 2, 4]))]
    if mark:
        history.note_refused(values, "the validator's verdict")
    try:
        if len(values) == 1:
            ack = await log.append(topic.name, values[0], partition=number)
        else:
            ack = await log.append_batch(topic.name, values, partition=number)
    except OutcomeUnknown:
        trace.count("outcome unknown")
        return None
    except Unavailable as error:
        trace.count("not written")
        history.note_refused(values, error)
        return None
    except Rejected as error:
        _check_verdict(mark in (_FAIL, _RAISE), values, error)
        trace.count("batch rejected")
        return None
    if ack.count == 0:
        _check_verdict(mark == _SKIP, values, ack)
        trace.count("batch skipped")
        return None
    trace.count("append acknowledged", topic.name, ack)
    return history.check_ack(values, ack)


async def produce(world, log):
    topic, number = world.some_partition()
    producer, values, history = log.producer(topic.name), [], world.history
    routes = [{}, {"partition": number}, {"key": b"a"}, {"key": b"b"}]
    by_route = [[] for _ in routes]  # each route stays on one partition
    try:
        async with producer:
            for _ in range(world.random.randint(2, 10)):
                way, value = world.random.randrange(len(routes)), world.new_value(_some_mark(world))
                if not _is_good(value):
                    history.note_refused([value], "the validator's verdict")
                history.on_commit[value] = partial(_check_no_hole, history, value, list(by_route[way]))
                await producer.send(value, **routes[way])
                values.append(value)
                by_route[way].append(value)
                if world.chance(0.5):
                    await world.sleep(0, 0.1)
        promised = producer.acknowledged, producer.acknowledged
        _check_dealt_with(world, producer, values)
        _check_verdict(producer.skipped == len(values) - producer.acknowledged, values, f"{producer.skipped} skipped")
    except RecordRejected as error:
        promised = producer.acknowledged, producer.acknowledged
        for each in (error, *error.others):
            _check_verdict(values[each.index] == each.record.value and _is_bad(each.record.value), values, each)
        _check_dealt_with(world, producer, values[: error.index])
        history.note_refused([value for value in values if value not in history.places], error)
        world.cluster.trace.count("producer stopped at a record")
    except Unavailable as error:
        promised = producer.acknowledged, producer.acknowledged
        history.note_refused([value for value in values if value not in history.places], error)
    except OutcomeUnknown:
        promised = producer.acknowledged, len(values)
    written = defaultdict(list)
    for ledger, position in filter(None, map(history.places.get, values)):
        written[ledger].append(position)
    if not promised[0] <= sum(map(len, written.values())) <= promised[1]:
        raise Violation("a producer counts what it wrote", f"it promised {promised}, and wrote {[*written.values()]}")
    if any(positions != sorted(positions) for positions in written.values()):
        raise Violation("a producer keeps its order", f"its records are at {[*written.values()]}")


def _some_mark(world):
    return world.random.choice([_SKIP, _FAIL, _RAISE]) if world.cluster.shape.validator and world.chance(0.2) else b""


def _is_bad(value):
    return value.startswith((_FAIL, _RAISE))


def _is_good(value):
    return not value.startswith((_SKIP, _FAIL, _RAISE))


def _check_no_hole(history, value, earlier, position):
    for other in earlier:
        if other not in history.places and not other.startswith(_SKIP):
            raise Violation("a producer leaves no hole", f"{value[:20]} commits at {position} without {other[:20]}")


def _check_dealt_with(world, producer, values):
    for value in values:
        if value.startswith(_SKIP):
            world.cluster.trace.count("producer's record skipped")
        elif value not in world.history.places:
            raise Violation(
                "each record gets its own verdict", f"{value[:20]} is lost, with {producer.skipped} skipped"
            )


def _check_verdict(deserved, values, answer):
    if not deserved:
        raise Violation("each call gets its own verdict", f"{values[0][:20]} was answered with {answer!r}")
