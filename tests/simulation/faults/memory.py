"""A broker whose memory budget is taken up by somebody else."""


async def fill_pool(world):
    machine = world.victim()
    if node := machine.node:
        pool = world.random.choice(node.limits.budget.pools)
        world.note("pool full", machine.id, pool.name)
        process = machine.process
        pool.take(pool.limit_bytes)
        try:
            await world.while_it_lasts()
        finally:
            process.call(lambda: pool.give(pool.limit_bytes))
