"""Faults of processes and their clocks."""

from contextlib import suppress

from quorumlog import OutcomeUnknown, Unavailable
from quorumlog.protocol.ids import PartitionId

_DAY_MS = 86_400_000


async def crash(world, broker=None):
    machine = world.cluster[broker] if broker else world.victim()
    world.random.choice([machine.kill, machine.cut_power])()


async def crash_all(world):
    power_cut = world.chance(0.7)
    world.cluster.trace.count("power cut of all" if power_cut else "kill of all")
    for machine in world.cluster.machines:
        (machine.cut_power if power_cut else machine.kill)()


async def stop(world, broker=None):
    (world.cluster[broker] if broker else world.victim()).stop()


async def pause(world, broker=None):
    machine = world.cluster[broker] if broker else world.victim()
    world.note("pause", machine.id)
    with world.pausing(machine):
        await world.while_it_lasts()
    world.note("resume", machine.id)


async def jump_wall_clock(world):
    machine = world.victim()
    machine.wall_offset_ms = world.random.choice([-1, 1]) * world.random.choice([500, 60_000, 400 * _DAY_MS])
    world.note("wall clock", machine.id, machine.wall_offset_ms)
    if world.chance(0.5):
        await world.while_it_lasts()
        machine.wall_offset_ms = 0
        world.note("wall clock", machine.id, 0)


async def misdate_leader(world):
    """A leader's date is a month off for a while, and its topic has a retention of a week."""
    if not world.clients:
        return
    topic, number = world.some_partition()
    if topic.index_keys or not (leader := world.cluster.leader(PartitionId(topic.id, number))):
        return
    machine = world.cluster[leader]
    machine.wall_offset_ms = world.random.choice([-30, 30]) * _DAY_MS
    world.note("wall clock", machine.id, machine.wall_offset_ms)
    world.expiring.add(topic.name)
    try:
        with suppress(Unavailable, OutcomeUnknown):
            await world.clients[0].alter_topic(topic.name, retention_ms=7 * _DAY_MS, retention_bytes=0)
        await world.while_it_lasts()
    finally:
        machine.wall_offset_ms = 0
