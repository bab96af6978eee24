"""What clients do in a run. A workload is `async def step(world, log)`: one use of a real client, with its checks.

The scenario repeats the step, and cancels it when the faults end.
"""

from . import admin, reads, writes

# With the chance that a run has it, and the mean pause between its steps in election timeouts.
WORKLOADS = [
    (writes.append, 1.0, 0.3),
    (writes.append_at_once, 0.5, 1.5),
    (writes.append_and_cancel, 0.5, 1.0),
    (writes.produce, 0.4, 2.0),
    (reads.read, 0.8, 1.0),
    (reads.positions, 0.6, 0.7),
    (reads.follow, 0.4, 1.0),
    (admin.alter, 0.4, 3.0),
    (admin.transfer, 0.4, 4.0),
    (admin.move, 0.6, 2.5),
    (admin.create_and_delete, 0.3, 4.0),
    (admin.status, 0.2, 4.0),
]
