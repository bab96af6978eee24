"""Faults of disks."""

_KINDS = [None, None, "sync", "sync", "write", "sync_directory", "rename", "remove", "save", "saved"]


async def crash_in_job(world, broker=None):
    machine = world.cluster[broker] if broker else world.victim()
    nth, kind = _some_operation(world)
    machine.crash_in_job(nth, world.random.choice([machine.kill, machine.cut_power]), kind=kind)
    await _while_armed(world, machine)


async def fail_operation(world, broker=None):
    """A failed sync drops its data, and later ones succeed."""
    machine = world.cluster[broker] if broker else world.victim()
    nth, kind = _some_operation(world)
    machine.disk.fail_at(nth, kind=kind)
    await _while_armed(world, machine)


async def slow_disk(world):
    machine = world.victim()
    machine.disk_latency_s = world.timeouts_s(0.1, 0.8)
    world.note("slow disk", machine.id, machine.disk_latency_s)
    try:
        await world.while_it_lasts()
    finally:
        machine.disk_latency_s = world.cluster.shape.disk_latency_s


async def hang_job(world, broker=None):
    """One job hangs, at times for long enough to count as a stall, while the disk serves the others."""
    machine = world.cluster[broker] if broker else world.victim()
    machine.hangs_s += [0] * world.random.randrange(3) + [world.timeouts_s(0.5, 8)]
    world.note("hang", machine.id, list(machine.hangs_s))


async def fill_disk(world):
    machine = world.victim()
    world.note("disk full", machine.id)
    machine.disk.full = True
    try:
        await world.while_it_lasts()
    finally:
        machine.disk.full = False


def _some_operation(world):
    kind = world.random.choice(_KINDS)
    return world.random.randint(1, 3 if kind else 25), kind


async def _while_armed(world, machine):
    try:
        await world.sleep(3, 6)
    finally:
        machine.disk.cancel_fault()
