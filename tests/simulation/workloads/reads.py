"""Reads at every consistency. All give committed records with no gap, and all but local ones miss no earlier commit."""

from contextlib import suppress

import trio

from quorumlog import PositionOutOfRange, Rejected, Unavailable
from tests.simulation.checks.violation import Violation

_CONSISTENCIES = ["linearizable", "linearizable", "lease", "local"]
_LIMITS = [None, None, None, 1, 5, 1000]


async def read(world, log):
    with suppress(Unavailable):
        await checked_read(world, log, *world.some_partition(), **_some_options(world))


async def follow(world, log):
    with suppress(Unavailable), trio.move_on_after(world.timeouts_s(2, 10)):
        await checked_read(world, log, *world.some_partition(), follow=True, **_some_options(world))


async def positions(world, log):
    topic, _ = world.some_partition()
    ledgers = [world.ledger(topic, number) for number in range(topic.partitions)]
    before = [(ledger.start_position, len(ledger.values)) for ledger in ledgers]
    with suppress(Unavailable):
        ranges = await log.positions(topic.name, consistency=world.random.choice(["linearizable", "lease"]))
        for held, ledger, (start, end) in zip(ranges, ledgers, before, strict=True):
            if not (start <= held.start <= ledger.start_position and end <= held.end <= len(ledger.values)):
                raise Violation("linearizable reads", f"{ledger.label} gave {held}, having reached {start}-{end}")


async def checked_read(world, log, topic, number, *, consistency, back=None, limit=None, follow=False):
    """From the earliest, or from `back` records before the end. Returns the position that it reached."""
    ledger, local = world.ledger(topic, number), consistency == "local"
    floor = len(ledger.values)
    position = None if back is None else max(0, floor - back)
    options = {"start": "earliest" if position is None else position, "consistency": consistency, "follow": follow}
    count = 0
    try:
        async with log.read(topic.name, partition=number, limit=limit, **options) as records:
            async for record in records:
                expected = min(record.position, ledger.start_position) if position is None else position
                if world.history.check_record(record) is not ledger or record.position != expected:
                    raise Violation("reads have no gaps", f"{ledger.label} gave {record.position} for {expected}")
                position, count = record.position + 1, count + 1
    except PositionOutOfRange as error:
        if not (position < error.start <= ledger.start_position or (local and position > error.end)):
            raise Violation("retained records can be read", f"{ledger.label}: {error}") from error
        world.cluster.trace.count("position out of range")
        return position
    except Rejected:
        if not local:  # a local one may have asked a broker that has no copy
            raise
        return position
    reached = ledger.start_position if position is None else position
    if reached < floor and not local and count != limit:
        raise Violation("linearizable reads", f"a read of {ledger.label} ends at {reached}, after commit of {floor}")
    world.cluster.trace.count("read finished", topic.name, number, consistency, reached)
    return reached


def _some_options(world):
    choice = world.random.choice
    return {"consistency": choice(_CONSISTENCIES), "back": choice([None, 0, 3, 20]), "limit": choice(_LIMITS)}
