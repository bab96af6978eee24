"""What goes wrong in a run. A fault is `async def fault(world)`: it does its harm, waits, and undoes it in `finally`.

Faults overlap. One that ends a process need not start it again, since the scenario does that.
"""

from . import ambushes, disks, links, memory, processes, rollbacks, rot, wipes

# With how often each is drawn, in a run that has it at all.
FAULTS = {
    links.isolate: 4,
    links.split: 2,
    links.cut_one_link: 2,
    links.cut_one_way: 2,
    links.slow_link: 2,
    links.reset_connections: 2,
    links.black_hole: 1,
    processes.crash: 3,
    processes.crash_all: 1,
    processes.stop: 2,
    processes.pause: 3,
    processes.jump_wall_clock: 1,
    processes.misdate_leader: 2,
    disks.crash_in_job: 3,
    disks.slow_disk: 1,
    disks.hang_job: 2,
    disks.fail_operation: 2,
    disks.fill_disk: 1,
    rot.rot: 4,
    memory.fill_pool: 2,
    wipes.wipe: 4,
    wipes.cut_power_and_tail: 2,
    rollbacks.roll_back: 2,
    ambushes.ambush: 5,
    ambushes.depose_each_leader: 2,
    ambushes.wake_deposed_leader: 2,
}

# A bug that needs several steps of one kind hides in a run that has a little of everything.
_THEMES = [
    [ambushes.depose_each_leader],
    [ambushes.depose_each_leader],
    [ambushes.ambush],
    [wipes.wipe, ambushes.ambush],
    [rollbacks.roll_back, wipes.cut_power_and_tail, links.isolate, processes.crash],
    [ambushes.wake_deposed_leader],
    [disks.crash_in_job, disks.fail_operation, processes.crash_all],
    [rot.rot, processes.crash],
    [processes.misdate_leader],
]


def draw_faults(world):
    """The faults of one run."""
    if world.chance(0.3):
        return world.random.choice(_THEMES)
    return [fault for fault in FAULTS if world.chance(0.5)] or list(FAULTS)
