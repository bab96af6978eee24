"""The manual's recipes as programs. Each is `async def program(world, log)`, and is started again whenever it ends.

What a program keeps in `world` stands for its own database, and outlives its crashes.
"""

from quorumlog import Checkpoint, StaleCheckpoint

from .evidence import COPIES, INPUTS, INVOICES, invoices_for

SESSION_TIMEOUT_S = 2


async def relay(world, log):
    """The tutorial's outbox."""
    while True:
        await world.sleep(0.1, 1)
        run = world.new_serial()
        for row in world.outbox:
            row.run = row.run or run
        rows = list(world.outbox)
        for row in rows:
            await log.append(INPUTS, row.value, key=row.key, source=f"outbox/{row.run}", sequence=row.id)
            world.evidence.due[INPUTS].add(row.value)
            await world.sleep(0, 0.05)  # a crash here sends the row again
            world.outbox.remove(row)
        if rows:
            await log.forget_sources(INPUTS, *sorted({f"outbox/{row.run}" for row in rows}))


async def load(world, log):
    """A producer, some of whose records the validator skips."""
    async with log.producer(INPUTS) as producer:
        while True:
            await world.sleep(0.3, 1.5)
            kinds = world.random.choices([b"line", b"debug"], [3, 1], k=world.random.randint(1, 4) * world.open)
            values = [world.new_value(kind) for kind in kinds]
            for value in values:
                await producer.send(value, key=value[:12])
            await producer.flush()
            world.evidence.due[INPUTS].update(value for value in values if value.startswith(b"line"))


async def copy(world, log):
    """A consumer that hands its outputs to a producer, and commits automatically."""
    consumer = log.consumer(INPUTS, group="copy", session_timeout=SESSION_TIMEOUT_S)
    async with log.producer(COPIES) as producer, consumer:
        async for record in consumer:
            world.evidence.note_copied(record)
            await producer.send(record.value, key=record.key)


async def bill(world, log):
    """A consumer that writes two outputs for each input, once each."""
    async with log.consumer(INPUTS, group="bill", session_timeout=SESSION_TIMEOUT_S) as consumer:
        async for record in consumer:
            for n, invoice in enumerate(invoices_for(record.value)):
                source = consumer.source(record, n)
                await log.append(INVOICES, invoice, key=record.key or b"", source=source, sequence=record.position)
                world.evidence.due[INVOICES].add(invoice)


async def index(world, log):
    """A reader that keeps its place in its own database, and starts over when it is told that the place is stale."""
    checkpoint = Checkpoint(world.checkpoint) if world.checkpoint else await log.checkpoint(INPUTS, at="earliest")
    try:
        async for record in log.read(INPUTS, start=checkpoint, follow=True):
            world.evidence.indexed.add(record.value)
            checkpoint.advance(record)
            world.checkpoint = str(checkpoint)
    except StaleCheckpoint:
        world.count("stale checkpoint")
        world.checkpoint = None


PROGRAMS = [relay, load, copy, copy, bill, bill, index]
