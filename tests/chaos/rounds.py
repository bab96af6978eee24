"""The rounds of a run. Each begins with a whole cluster, and has undone its outages when it ends."""

from contextlib import ExitStack
from functools import partial

import trio

from . import outages
from .network import Namespaces


async def minority(outage, world):
    """One broker is struck, and stays so until every partition has taken an append without it."""
    with outage(world, [world.random.choice(world.brokers.members)]):
        await world.wait_for_progress()
        await trio.sleep(world.random.uniform(0, 2))


async def blackout(world):
    with outages.kill(world, world.brokers.members):
        await trio.sleep(world.random.uniform(0, 1))


async def storm(world):
    """Outages overlap, and follow each other too quickly to recover from. There may be no majority."""
    random, members = world.random, world.brokers.members
    for _ in range(random.randint(2, 4)):
        kinds = [random.choice(outages.OF_PROCESSES)]
        if isinstance(world.network, Namespaces):
            kinds = random.sample(kinds + random.sample(outages.OF_LINKS, 2), 2)
        with ExitStack() as stack:
            for outage in kinds:
                stack.enter_context(outage(world, random.sample(members, random.randint(1, 2))))
                await trio.sleep(random.uniform(0.1, 1.5))
        await trio.sleep(random.uniform(0, 1.5))


ANYWHERE = {
    **{outage.__name__: partial(minority, outage) for outage in outages.OF_PROCESSES},
    "blackout": blackout,
    "storm": storm,
}
ROUNDS = ANYWHERE | {outage.__name__: partial(minority, outage) for outage in outages.OF_LINKS}
