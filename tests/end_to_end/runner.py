"""One seed's run: start the programs, let events befall them one after another, and check each input's outputs."""

import tempfile
from functools import partial
from pathlib import Path
from random import Random

import trio

from quorumlog import ValidationResult
from tests.scenarios.failures.support import CALM
from tests.simulation.checks.violation import Violation
from tests.simulation.cluster import Shape
from tests.simulation.runner import run_shape

from .events import EVENTS
from .evidence import COPIES, INVOICES
from .programs import PROGRAMS
from .world import MAX_WAIT_S, World

EVENTS_IN_A_RUN = 4

# A set of seeds that has not run each of these has not tested what it is meant to.
RARE_PATHS = [
    "backup restored",
    "brokers added",
    "directory put back",
    "group reset",
    "more partitions refused",
    "partitions added",
    "power cut",
    "program killed",
    "stale checkpoint",
    "tail lost by force",
    "topic made again",
    "wrong date",
]


def skip_debug(batch):
    debug = any(record.value.startswith(b"debug") for record in batch.records())
    return ValidationResult.SKIP if debug else ValidationResult.OK


def run_seed(seed, verbose=False):
    # The simulation's own referee is off, since a forced recovery breaks Raft's rules on purpose.
    shape = Shape(seed, Random(seed).choice([1, 3, 3, 3, 5]), CALM, skip_debug, refereed=False)
    with tempfile.TemporaryDirectory() as scratch:
        return run_shape(shape, partial(_play, Path(scratch)), verbose)


async def _play(scratch, cluster):
    world = World(cluster, scratch)
    await cluster.start()
    async with world.operator() as log:
        await world.create_inputs(log)
        for topic in COPIES, INVOICES:
            await log.create_topic(topic, partitions=2)
    async with trio.open_nursery() as tasks:
        tasks.start_soon(world.fill_outbox)
        for program in PROGRAMS:
            tasks.start_soon(world.supervise, program)
        for event in world.random.choices(EVENTS, k=EVENTS_IN_A_RUN):
            await world.sleep(2, 4)
            cluster.trace.note("event", event.__name__)
            async with world.operator() as log:
                await event(world, log)
            await world.until_whole()
        await world.sleep(2, 4)
        await _require_every_output(world)
        tasks.cancel_scope.cancel()


async def _require_every_output(world):
    world.open = False
    for _ in range(MAX_WAIT_S // 2):
        await trio.sleep(2)
        unsent = bool(world.outbox) and "rows are left in the outbox"
        if not (missing := unsent or world.evidence.missing_outputs(await world.audit())):
            return
    raise Violation("each input has its outputs", f"after {MAX_WAIT_S} s, {missing}")
