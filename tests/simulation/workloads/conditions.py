"""Writers that race on a position or on a key's version, and relays that crash and resend under a source's name."""

from contextlib import suppress

import trio

from quorumlog import OutcomeUnknown, PositionConflict, Unavailable
from quorumlog.protocol.partitioner import partition_for_key
from tests.simulation.checks.conditions import Attempt
from tests.simulation.checks.violation import Violation

from .streams import some_stream


async def race_for_position(world, _):
    topic, number = world.some_partition()
    end = len(world.ledger(topic, number).values)
    await _race(world, topic, number, "expected_position", end, partition=number)


async def race_for_version(world, _):
    topic, key = some_stream(world)
    number = partition_for_key(key, topic.partitions)
    await _race(world, topic, number, "expected_version", len(world.ledger(topic, number).streams[key]), key=key)


async def relay(world, log):
    """It starts a little before the last row that it knows was written, and its forerunner may still be running."""
    topic, number = world.some_partition()
    source = world.random.choice(["outbox", "outbox", "mirror"])
    ledger = world.ledger(topic, number)
    first = max(0, world.relayed[ledger, source] - world.random.choice([0, 0, 1, 2]))
    with trio.move_on_after(world.timeouts_s(0, world.random.choice([0.1, 2, 10]))):
        for row in range(first, first + world.random.randint(1, 3)):
            options = {"expected_position": len(ledger.values)} if world.chance(0.15) else {}
            if not await _attempt(
                world, log, topic, number, partition=number, source=source, sequence=2 * row, **options
            ):
                return
            world.relayed[ledger, source] = row + 1


async def forget(world, log):
    """Each step has a source of its own, so that a request which arrives late cannot disturb another's."""
    (topic, number), source = world.some_partition(), f"brief {world.random.getrandbits(64)}"

    async def write(sequence):
        return await _attempt(world, log, topic, number, partition=number, source=source, sequence=sequence)

    async def check_listed():
        sources = await log.sources(topic.name, partition=number)
        listed = next((it.sequence for it in sources if it.name == source), None)
        if listed != ledger.sources.get(source):
            raise Violation("a source is listed until it is forgotten", f"{source} of {ledger.label} is at {listed}")

    ledger = world.ledger(topic, number)
    with suppress(Unavailable, OutcomeUnknown):
        if await write(5):
            await check_listed()
            await log.forget_sources(topic.name, source)
            ledger.sources.pop(source, None)
            await check_listed()
            world.cluster.trace.count("source forgotten")
            await write(1)


async def _race(world, topic, number, condition, count, **options):
    """Some count on a rival's records, which have yet to commit."""
    async with trio.open_nursery() as tasks:

        async def write(expected):
            await _attempt(world, world.random.choice(world.clients), topic, number, **options, **{condition: expected})

        for _ in range(world.random.randint(1, 3)):
            tasks.start_soon(write, max(0, count + world.random.choice([0, 0, 0, 0, 1, 1, -1])))
            if world.chance(0.3):
                await world.sleep(0, 0.05)


async def _attempt(world, log, topic, number, **options):
    """Whether it was written, now or as a source's earlier batch."""
    history, trace = world.history, world.cluster.trace
    kind = "version" if "expected_version" in options else "position" if "expected_position" in options else "sequence"
    values = [world.new_value() for _ in range(world.random.choice([1, 1, 2]))]
    attempt = Attempt(history, world.ledger(topic, number), values, options)
    try:
        ack = await log.append_batch(topic.name, values, **options)
    except PositionConflict as error:
        attempt.check_conflict(error)
        trace.count(f"{kind} in conflict", topic.name, number, error.actual)
        return False
    except OutcomeUnknown:
        trace.count(f"{kind} with outcome unknown")
        return False
    except Unavailable as error:
        history.note_refused(values, error)
        return False
    if ack.duplicate:
        attempt.check_duplicate(ack)
        trace.count("duplicate of a source", topic.name, options)
    else:
        history.check_ack(values, ack)
        trace.count(f"{kind} won", topic.name, ack)
    return True
