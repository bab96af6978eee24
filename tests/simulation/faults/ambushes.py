"""Faults that wait for a delicate moment, which one that strikes at a random time would seldom hit."""

import trio

from . import disks, links, processes

_MOMENTS = [
    ["election"],
    ["joint configuration"],
    ["joint configuration", "configuration change"],
    ["snapshot install", "snapshot install of the catalog", "snapshot in chunks", "learner founded"],
    ["truncation", "compaction", "compaction of the catalog", "compaction of the groups"],
    ["hand-over"],
]
_BLOWS = [
    links.isolate,
    processes.crash,
    processes.crash,
    processes.pause,
    processes.stop,
    disks.crash_in_job,
    disks.fail_operation,
    disks.hang_job,
]


async def ambush(world):
    broker = await _next(world, world.random.choice(_MOMENTS))
    if world.chance(0.5):
        await trio.sleep(world.random.uniform(0, 4 * world.cluster.shape.weather.latency_s))
    await world.random.choice(_BLOWS)(world, broker)


async def depose_each_leader(world):
    """Each new leader is cut off as its forerunner is let back, which leaves rival tails as in Raft's figure 8."""
    cluster = world.cluster
    if world.deposing.locked():  # two at once would leave no majority
        return
    async with world.deposing:
        partition = world.random.choice(world.partitions())
        broker = cluster.leader(partition) or world.victim().id
        for _ in range(world.random.choice([2, 2, 3, 3, 4])):
            world.note("depose", broker, partition)
            with cluster.isolating(broker), trio.move_on_after(5 * cluster.timeout_s):
                broker = await _next(world, ["election"], partition)
        await world.sleep(1, 2)


async def wake_deposed_leader(world):
    """It sleeps through its successor's election, and wakes to waiting clients and no word from other brokers."""
    cluster = world.cluster
    if world.deposing.locked():
        return
    async with world.deposing:
        partition = world.random.choice(world.partitions())
        machine = cluster[cluster.leader(partition) or world.victim().id]
        world.note("depose in its sleep", machine.id, partition)
        with cluster.isolating(machine.id):
            with machine.process.pausing(), trio.move_on_after(5 * cluster.timeout_s):
                await _next(world, ["election"], partition)
                await world.sleep(0, 0.5)
            await world.sleep(0, 1)


async def _next(world, moments, partition=None):
    """The broker at which one of these is next counted."""
    found, happened = [], trio.Event()

    def listen(broker, where, _):
        if partition in (None, where):
            found.append(broker)
            happened.set()

    listeners = [world.cluster.trace.listeners[moment] for moment in moments]
    for each in listeners:
        each.append(listen)
    try:
        await happened.wait()
    finally:
        for each in listeners:
            each.remove(listen)
    return found[0]
